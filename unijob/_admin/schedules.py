"""The declared schedules."""

from datetime import UTC, datetime
from typing import NamedTuple

from unijob import _clock
from unijob._features.schedules.declaring import declared
from unijob._features.schedules.scheduler import last_tick, send_tick
from unijob._serialization.envelope import Envelope


class Listed(NamedTuple):
    name: str
    job: str
    when: str
    next: datetime
    last: datetime | None


def schedules() -> list[Listed]:
    now = _clock.now().timestamp()
    return [
        Listed(
            each.name,
            each.job,
            str(each.timetable),
            datetime.fromtimestamp(each.timetable.after(now), UTC),
            None if (last := last_tick(each)) is None else datetime.fromtimestamp(last, UTC),
        )
        for each in declared().values()
    ]


def run_now(name: str) -> Envelope | None:
    """Enqueue its job once more. Its ticks stay as they are."""
    return send_tick(declared()[name], _clock.now().timestamp(), on_request=True)
