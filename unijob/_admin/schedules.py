"""The declared schedules."""

from datetime import UTC, datetime
from typing import NamedTuple

from unijob import _clock
from unijob._features.schedules.declaring import declared
from unijob._features.schedules.scheduler import is_overdue, last_tick, send_tick
from unijob._serialization.envelope import Envelope


class ListedSchedule(NamedTuple):
    name: str
    job: str
    when: str
    next: datetime
    last: datetime | None
    unattended: bool
    """Whether nobody runs it, so that `next` is only when it would be due."""


def schedules() -> list[ListedSchedule]:
    now = _clock.now().timestamp()
    found = []
    for each in declared().values():
        last = last_tick(each)
        found.append(
            ListedSchedule(
                name=each.name,
                job=each.job,
                when=str(each.timetable),
                next=datetime.fromtimestamp(each.timetable.after(now), UTC),
                last=None if last is None else datetime.fromtimestamp(last, UTC),
                unattended=is_overdue(each),
            )
        )
    return found


def run_now(name: str) -> Envelope | None:
    """Enqueue its job once more. Its ticks stay as they are."""
    return send_tick(declared()[name], _clock.now().timestamp(), on_request=True)
