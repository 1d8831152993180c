"""One key of a rate: the time of its next start, and the jobs that wait for one.

A job over the rate joins a waitlist. The first few of those are always on their way back, timed to reach a worker
just before their start, and each that arrives sends the next. How long before is learnt from how late they arrive, so
that workers wait as little as their broker allows.
"""

import math
from functools import partial

import msgspec

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._features.base import digest, home, later
from unijob._features.gates.agenda import Appointment
from unijob._features.gates.gate import ALL_AT_ONCE, Gate, GateRecord, Pass
from unijob._features.gates.keys import rate_keys
from unijob._features.waitlist import Waiter, is_entry_of
from unijob._serialization.envelope import Envelope
from unijob._timings import timings
from unijob.store.base import Store

_PATIENCE = 1.0  # the longest that a worker waits for a start
_MARGIN = 0.02
_HALF_LIFE = 5.0  # of what was learnt about lateness
_ROUNDING = 0.001
_MOST_CREDIT = 0.3
_ENOUGH_TO_GO_ON = 3  # jobs on their way
_MOST_ON_THEIR_WAY = 200


class Returning(msgspec.Struct):
    """The jobs that are on their way back from one waitlist."""

    coming: dict[str, float] = {}
    """By entry, until when its job is expected."""
    lateness: float = 0.05


class Pace(GateRecord):
    next_start: float = 0
    lines: dict[str, Returning] = {}
    """By waitlist."""


class Pacer(Gate[Pace]):
    record_type = Pace

    @staticmethod
    def all(store: Store, adapter: Adapter, job: Declaration, envelope: Envelope) -> list["Pacer"]:
        """Return one for each key under which the job's rate counts it."""
        pacers = []
        for key in rate_keys(store, job, envelope):
            assert job.options.rate
            waitlist = f"rate:{key}:{home(store, adapter)}:{digest(envelope.queue)[:8]}"
            address = Appointment("rate", key, waitlist, job.name, job.options.rate.burst, job.options.rate.interval)
            pacers.append(Pacer(store, adapter, envelope.queue, address))
        return pacers

    @staticmethod
    def at(store: Store, adapter: Adapter, queue: str, address: Appointment) -> "Pacer":
        """Return the pacer of an appointment, under today's options."""
        interval, burst = address.interval, address.size
        job = registry.find(address.job)
        if job and job.options.rate:
            interval, burst = job.options.rate.interval, job.options.rate.burst
        # The jobs of a waitlist from other settings only have to get to the one that is in use now.
        is_outdated = address.waitlist.split(":")[2:3] != [home(store, adapter)]
        if is_outdated or (job and not job.options.rate):
            interval, burst = _ROUNDING, ALL_AT_ONCE
        return Pacer(store, adapter, queue, msgspec.structs.replace(address, interval=interval, size=burst))

    def reserve(self, envelope: Envelope, limit: str) -> float | None:
        """Return the time of the job's start by the store's clock, or else leave it in the waitlist.

        `limit` is the key of its limit.
        """
        if envelope.rate_turn:  # its sender does this too, but perhaps too late to keep another from sending it again
            self.store.remove_entry(self.waitlist.name, envelope.rate_turn)
        start: float | None = self._change(partial(self._reserve, envelope, limit))
        if start is None:
            self.join(envelope.replace(rate_turn=None))
        return start

    def pass_turn_on(self, turn: str, blocked_by: str) -> None:
        """Send another job in place of one that has not taken its turn. `blocked_by` is the limit that blocked it."""

        def pass_on(this: Pass[Pace]) -> None:
            self._returning(this.record).coming.pop(turn, None)
            self._choose(this, blocked_by)

        self.store.remove_entry(self.waitlist.name, turn)
        self._change(pass_on)

    def expects_a_job(self) -> bool:
        return bool(self._returning(self.read()).coming)

    def holds(self, envelope: Envelope) -> bool:
        """Return whether that job waits for a start, in the waitlist or on its way back."""
        if self.waitlist.holds(envelope):
            return True
        return any(is_entry_of(entry, envelope) for entry in self._returning(self.read()).coming)

    def _reserve(self, envelope: Envelope, limit: str, this: Pass[Pace]) -> float | None:
        pace, now, turn, interval = this.record, this.now, envelope.rate_turn, self.address.interval
        returning = self._returning(pace)
        if turn and returning.coming.pop(turn, None) and envelope.run_at:
            late = now - self.store.skew - envelope.run_at.timestamp()
            remembered = returning.lateness * 0.5 ** (interval / _HALF_LIFE)
            returning.lateness = min(max(late, remembered), _PATIENCE)
        if self.adapter.in_caller:
            patience = math.inf
        else:
            patience = _PATIENCE if turn else 0
        start = max(self._first_start(pace, now), now)
        if start - now > patience + _ROUNDING:
            self._expect(this, envelope, limit)
            return None
        # One that comes a little late does not put off the next.
        credit = min(interval / 4, _MOST_CREDIT) if turn else 0
        pace.next_start = max(pace.next_start, now - credit) + interval
        if turn or not returning.coming:
            self._choose(this)
        return start

    def _first_start(self, pace: Pace, now: float) -> float:
        """It lies in the past by as many starts as may come at once."""
        return max(pace.next_start, now) - (self.address.size - 1) * self.address.interval

    def _choose(self, this: Pass[Pace], blocked_by: str = "") -> None:
        """Choose all that should be at a worker by now. Where those are too few to go on, one more gets a delay."""
        now, interval, returning = this.now, self.address.interval, self._returning(this.record)
        coming = returning.coming
        first = self._first_start(this.record, now) - min(returning.lateness + _MARGIN, _PATIENCE)
        wanted = int((now - first) / interval) + 1 if first <= now else 0
        if wanted < _ENOUGH_TO_GO_ON:
            wanted += 1
        wanted = min(wanted, _MOST_ON_THEIR_WAY)
        if len(coming) >= wanted:
            return
        for waiter in self._heads(this, self.waitlist, wanted, blocked_by):
            if waiter.entry not in coming and len(coming) < wanted:
                due = max(first + len(coming) * interval, now)
                coming[waiter.entry] = due + timings.lease
                if waiter.envelope:
                    waiter.envelope = later(waiter.envelope, due - now).replace(rate_turn=waiter.entry)
                this.chosen.append(waiter)

    def _withdraw(self, record: Pace, waiter: Waiter) -> None:
        self._returning(record).coming.pop(waiter.entry, None)

    def _returning(self, pace: Pace) -> Returning:
        return pace.lines.setdefault(self.waitlist.name, Returning())

    def _expire(self, record: Pace, now: float) -> None:
        for waitlist, returning in list(record.lines.items()):
            returning.coming = {entry: until for entry, until in returning.coming.items() if until > now}
            if not returning.coming and waitlist not in record.waitlists:
                del record.lines[waitlist]

    def _next_expiry(self, record: Pace) -> float | None:
        if coming := self._returning(record).coming:
            return min(coming.values())
        # The job that is about to be sent will be expected until then.
        return self._first_start(record, self.store.now()) + timings.lease

    def _seconds_to_keep(self, record: Pace, now: float) -> float:
        ends = [until for returning in record.lines.values() for until in returning.coming.values()]
        return max(record.next_start, now, *ends) - now
