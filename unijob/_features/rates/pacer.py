"""One key of a rate: the time of its next start, and the jobs that wait for one.

A job over the rate joins a waitlist in the store, and its message is acknowledged. The first few of those are always on
their way back, timed to reach a worker just before their start, and each that arrives sends the next. How long before
is learnt from how late they arrive, so that workers wait as little as their broker allows. In case one is lost, a
delayed message keeps coming back to look.
"""

import logging
import math
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.routing import send_again
from unijob._features.base import control_message, digest, home, join_waitlist, later
from unijob._job.rate import Rate
from unijob._serialization.envelope import Envelope
from unijob._timings import timings
from unijob.errors import BrokerError, ConfigurationError, StoreError
from unijob.store.base import Store

log = logging.getLogger("unijob")

T = TypeVar("T")

PACE = "unijob.pace"

_PATIENCE = 1.0  # the longest that a worker waits for a start
_MARGIN = 0.02
_HALF_LIFE = 5.0
_ROUNDING = 0.001
_MOST_ON_THEIR_WAY = 200
_WATCH_MISSED = 60.0
_KEPT = 3600.0


class Line(msgspec.Struct):
    """What is known of one waitlist."""

    coming: dict[str, float] = {}
    """By entry, until when a job that was sent on is expected."""
    lateness: float = 0.05
    watch: str = ""
    watched_until: float = 0


class Pace(msgspec.Struct):
    version: str = ""
    next_start: float = 0
    lines: dict[str, Line] = {}


Turns = list[tuple[str, bytes, float]]
"""Entries, their jobs, and when each is to come due."""


class Pacer:
    def __init__(self, store: Store, adapter: Adapter, key: str, waitlist: str, job: str, interval: float, burst: int):
        self._store, self._adapter, self._key, self._waitlist, self._job = store, adapter, key, waitlist, job
        self._interval, self._burst = interval, burst
        self._patience = math.inf if adapter.in_caller else 0 if adapter.shares_callers_state else _PATIENCE

    @staticmethod
    def of(store: Store, adapter: Adapter, job: str, rate: Rate, envelope: Envelope) -> "Pacer":
        scope = f"group {rate.group}" if rate.group else f"job {job}"
        key = digest(store.scoped(f"{scope} {rate.key and envelope.rate_key}"))
        waitlist = f"rate:{key}:{home(store, adapter)}:{digest(envelope.queue)[:8]}"
        return Pacer(store, adapter, key, waitlist, job, rate.interval, rate.burst)

    def reserve(self, envelope: Envelope) -> float | None:
        """The time of its start, by the store's clock; None if it is to join the waitlist."""
        turn = envelope.rate_turn

        def reserve(pace: Pace, line: Line, now: float) -> tuple[float | None, Turns]:
            if turn and line.coming.pop(turn, None) and envelope.run_at:
                late = now - self._store.skew - envelope.run_at.timestamp()
                line.lateness = min(max(late, line.lateness * 0.5 ** (self._interval / _HALF_LIFE)), _PATIENCE)
            start = max(self._first_start(pace, now), now)
            patience = self._patience if turn or self._adapter.in_caller else 0
            if start - now > patience + _ROUNDING:
                return None, []
            # One that comes a little late does not put off the next.
            credit = min(self._interval / 4, 0.3) if turn else 0
            pace.next_start = max(pace.next_start, now - credit) + self._interval
            return start, self._choose(pace, line, now) if turn else []

        if turn:  # its sender does this too, but perhaps too late to keep another from sending it again
            self._store.remove_entry(self._waitlist, turn)
        start, turns = self._change(reserve)
        with suppress(StoreError, BrokerError):  # they stay in the waitlist
            self._send(turns)
        return start

    def join(self, envelope: Envelope) -> None:
        """If this raises, the job is still the caller's."""
        entry = join_waitlist(self._store, self._waitlist, envelope)
        try:
            if not (self.send_on() or self._adapter.shares_callers_state):
                address = self._key, self._waitlist, self._job, self._interval, self._burst
                watch = control_message(PACE, self._adapter, envelope.queue, timings.wake, address)
                self._adapter.resend([watch])
                self.still_watched_by(watch.id)
        except (StoreError, BrokerError):
            with suppress(StoreError):
                self._store.remove_entry(self._waitlist, entry)
            raise

    def send_on(self, instead_of: str = "") -> bool:
        """Send the jobs whose start is near. Returns whether the waitlist is watched."""

        def choose(pace: Pace, line: Line, now: float) -> tuple[Turns, bool]:
            line.coming.pop(instead_of, None)
            return self._choose(pace, line, now), line.watched_until > now

        if instead_of:
            self._store.remove_entry(self._waitlist, instead_of)
        turns, watched = self._change(choose)
        self._send(turns)
        return watched

    def still_watched_by(self, id: str) -> bool:
        def ask(pace: Pace, line: Line, now: float) -> bool:
            if line.watched_until > now and line.watch != id:
                return False
            waiting = bool(self._store.first_entries(self._waitlist, 1))
            line.watch, line.watched_until = id, now + _WATCH_MISSED if waiting else 0
            return waiting

        return self._change(ask)

    def _first_start(self, pace: Pace, now: float) -> float:
        """It lies in the past by as many starts as may come at once."""
        return max(pace.next_start, now) - (self._burst - 1) * self._interval

    def _choose(self, pace: Pace, line: Line, now: float) -> Turns:
        """All that should be at a worker by now. Where those are too few to keep going, one more, with a delay."""
        first = self._first_start(pace, now) - min(line.lateness + _MARGIN, self._patience)
        due_now = int((now - first) / self._interval) + 1 if first <= now else 0
        wanted = min(due_now + (due_now < 3), _MOST_ON_THEIR_WAY)
        turns = []
        for entry, data in self._store.first_entries(self._waitlist, wanted) if len(line.coming) < wanted else ():
            if entry not in line.coming and len(line.coming) < wanted:
                turns.append((entry, data, due := max(first + len(line.coming) * self._interval, now)))
                line.coming[entry] = due + timings.lease
        return turns

    def _send(self, turns: Turns) -> None:
        for entry, data, due in turns:
            envelope = later(Envelope.loads(data), due - self._store.now())
            send_again(self._adapter, envelope.replace(rate_turn=entry))
            self._store.remove_entry(self._waitlist, entry)

    def _change(self, function: Callable[[Pace, Line, float], T]) -> T:
        """Every call writes, so one that read the waitlist too early loses to whoever has joined it since."""

        def apply(old: bytes | None) -> tuple[bytes, float, T]:
            pace, now = msgspec.json.decode(old or b"{}", type=Pace), self._store.now()
            for line in pace.lines.values():
                line.coming = {entry: until for entry, until in line.coming.items() if until > now}
            value = function(pace, pace.lines.setdefault(self._waitlist, Line()), now)
            pace.version = os.urandom(8).hex()
            return msgspec.json.encode(pace), max(pace.next_start - now, 0) + _KEPT, value

        return self._store.change(f"rate:{self._key}", apply)


def look_after(watch: Envelope, adapter: Adapter) -> None:
    try:
        key, waitlist, name, interval, burst = msgspec.json.decode(
            watch.arguments, type=tuple[str, str, str, float, int]
        )
    except msgspec.DecodeError:
        return
    if job := registry.find(name):
        interval, burst = (rate.interval, rate.burst) if (rate := job.options.rate) else (_ROUNDING, _MOST_ON_THEIR_WAY)
    try:
        pacer = Pacer(settings().require_store("A rate"), adapter, key, waitlist, name, interval, burst)
        pacer.send_on()
        if not pacer.still_watched_by(watch.id):
            return
    except (StoreError, ConfigurationError) as error:
        log.warning("Jobs that wait for the rate of %s cannot be sent on yet. %s", job.name if job else "a job", error)
    adapter.resend([later(watch, timings.wake)])
