"""Enqueuing the ticks of the declared schedules. Any number of processes may do so at once."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from unijob._around.events import printable
from unijob._send.enqueue import enqueue
from unijob._send.prepared import prepare
from unijob.errors import BrokerError, StoreError
from unijob.store import choosing
from unijob.store.schedules import Schedule, declared
from unijob.store.slots import digest, now

log = logging.getLogger("unijob")

T = TypeVar("T")

_CLAIM = 15.0  # longer than a send may take
_SOON = 1.0
_AFTER_A_FAILURE = 3.0
_FORGOTTEN = 90 * 24 * 3600.0


class Ticks(msgspec.Struct):
    timetable: str
    since: float
    """No tick up to here is to run any more."""
    last: float | None = None
    claimed: float | None = None
    """A tick that somebody is sending. If the claim runs out, another sends it."""
    claimed_until: float = 0


def last_tick(schedule: Schedule) -> float | None:
    stored = choosing.required("A schedule").read(_key(schedule))
    return msgspec.json.decode(stored, type=Ticks).last if stored else None


class Scheduler:
    def __init__(self) -> None:
        self._store = choosing.required("A schedule")
        self._looks = dict.fromkeys(declared, 0.0)
        self._met: set[str] = set()
        self._sent: dict[str, float] = {}

    def run(self, stop: threading.Event) -> None:
        # Never for long, since the wall clock may jump.
        while not stop.wait(min(max(self.look() - now(), 0.01), _SOON)):
            pass

    def look(self) -> float:
        """Send what is due, and return when to look again."""
        for name in [name for name, at in self._looks.items() if at <= now()]:
            try:
                self._looks[name] = self._advance(declared[name])
            except Exception as error:
                unexpected = not isinstance(error, StoreError | BrokerError)
                log.error("The schedule %s is held up: %s", printable(name), error, exc_info=unexpected)
                self._looks[name] = now() + _AFTER_A_FAILURE
        return min(self._looks.values())

    def _advance(self, schedule: Schedule) -> float:
        while True:
            tick, again = self._change(schedule, lambda ticks: self._claim(schedule, ticks))
            self._met.add(schedule.name)
            if tick is None:
                return again
            try:
                _send(schedule, tick)
            except Exception:
                with suppress(StoreError):  # so that it is the latest tick that is sent, once that works again
                    self._change(schedule, lambda ticks: setattr(ticks, "claimed", None))
                raise
            self._sent[schedule.name] = tick

    def _claim(self, schedule: Schedule, ticks: Ticks) -> tuple[float | None, float]:
        """Note the tick that was just sent, and claim the next. Returns that, or else when to look again."""
        at, timetable = now(), schedule.timetable
        if schedule.name not in self._met and ticks.timetable != str(
            timetable
        ):  # only once, or releases would take turns
            ticks.timetable, ticks.since = str(timetable), at
        if ticks.claimed is not None and ticks.claimed == self._sent.get(schedule.name):
            ticks.since, ticks.last, ticks.claimed = max(ticks.since, ticks.claimed), ticks.claimed, None
        if ticks.claimed is not None and ticks.claimed_until > at:
            return None, min(at + _SOON, timetable.after(at))
        ticks.claimed, ticks.claimed_until = ticks.claimed or timetable.latest(ticks.since, at), at + _CLAIM
        return ticks.claimed, timetable.after(max(ticks.since, at))

    def _change(self, schedule: Schedule, function: Callable[[Ticks], T]) -> T:
        def apply(old: bytes | None) -> tuple[bytes, float, T]:
            ticks = msgspec.json.decode(old, type=Ticks) if old else Ticks(str(schedule.timetable), now())
            value = function(ticks)
            return msgspec.json.encode(ticks), schedule.timetable.after(now()) - now() + _FORGOTTEN, value

        return self._store.change(_key(schedule), apply)


def _key(schedule: Schedule) -> str:
    return f"schedule:{digest(schedule.name)}"


def _send(schedule: Schedule, tick: float) -> None:
    """Under today's options, which may be from after the declaration. A tick that is sent twice has one id."""
    given = schedule.prepared
    id = digest(f"{schedule.name} {tick!r}")
    enqueue(prepare(given.job, *given.call, given.context).replace(id=id, arguments=given.arguments))
