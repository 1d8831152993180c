"""One key of a limit or a rate, and the jobs that wait for it.

A gate has a record in the store, and a waitlist for each backend and queue. Every change of the record also chooses
the jobs that may now go, and those are then sent back to their broker. They pass the gate anew when they arrive, so
sending one too many is harmless.
"""

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Generic, TypeVar

import msgspec

from unijob._adapter.base import Adapter
from unijob._features.gates.agenda import Agenda, Appointment, time_of
from unijob._features.gates.combining import Step, combined
from unijob._features.pause.pauses import Pauses
from unijob._features.waitlist import Waiter, Waitlist, send_back
from unijob._serialization.envelope import Envelope
from unijob._timings import timings
from unijob.errors import BrokerError, StoreError
from unijob.store.base import Store

log = logging.getLogger("unijob")

ALL_AT_ONCE = 100
"""How many jobs are sent at a time from a waitlist that nothing holds back any more."""

_MOST_ROUNDS = 10  # of choosing other jobs in place of refused ones; the sweep goes on from there


class Watch(msgspec.Struct, omit_defaults=True):
    """What a gate knows of a waitlist that has jobs."""

    queue: str
    other_gate: str = ""
    """Where all its jobs have both a limit and a rate, and the same key for the other of the two: that key."""
    joining: dict[str, float] = {}
    """By job, until when it is expected to join. The waitlist does not count as empty meanwhile."""
    agenda: str = ""
    appointment: str = ""


class GateRecord(msgspec.Struct):
    version: str = ""
    waitlists: dict[str, Watch] = {}


R = TypeVar("R", bound=GateRecord)


@dataclass
class Pass(Generic[R]):
    """One caller's part in a change of the record: what it sees, and what is left to do afterwards."""

    record: R
    now: float
    chosen: list[Waiter] = field(default_factory=list)
    emptied: list[Watch] = field(default_factory=list)
    look_at: float | None = None
    """When its waitlist needs a look for which it has no appointment yet."""


class Gate(ABC, Generic[R]):
    """A gate as one backend and queue see it. `address` says which it is."""

    record_type: type[R]
    sends_to_the_front = False

    def __init__(self, store: Store, adapter: Adapter, queue: str, address: Appointment) -> None:
        self.store, self.adapter, self.queue, self.address = store, adapter, queue, address
        self.waitlist = Waitlist(store, address.waitlist)
        self._record_key = f"{address.kind}:{address.key}"

    @abstractmethod
    def _expire(self, record: R, now: float) -> None:
        """Drop from the record what has run out."""

    @abstractmethod
    def _seconds_to_keep(self, record: R, now: float) -> float:
        """Return how long the record is of use when no job waits."""

    @abstractmethod
    def _choose(self, this: Pass[R]) -> None:
        """Add the jobs that may go now to `this.chosen`, and note in the record that they are on their way."""

    @abstractmethod
    def _withdraw(self, record: R, waiter: Waiter) -> None:
        """Note that a chosen job is not on its way after all."""

    @abstractmethod
    def _next_expiry(self, record: R) -> float | None:
        """Return when the first of what the waitlist waits for runs out, unless it is renewed or arrives."""

    def read(self) -> R:
        return self._decode(self.store.read(self._record_key), self.store.now())

    def join(self, envelope: Envelope) -> None:
        """Leave a job in the waitlist, after `_expect` has noted it. If this raises, it is still the caller's."""
        self.waitlist.join(envelope)

        def joined(this: Pass[R]) -> None:
            self._watch(this).joining.pop(envelope.id, None)
            self._choose(this)

        try:
            self._change(joined)
        except (StoreError, BrokerError) as error:
            log.warning("%s[%s] waits in the store until its next sweep. %s", envelope.job, envelope.id, error)

    def look_after(self, *, in_sweep: bool) -> None:
        """Send on what a lost message or a dead worker has held up, and make the next appointment."""

        agenda = Agenda(self.store, self.adapter, self.queue).name

        def look(this: Pass[R]) -> None:
            watch = self._watch(this)
            if watch.agenda != agenda or (watch.appointment and time_of(watch.appointment) <= this.now + 0.001):
                watch.appointment = ""
            self._choose(this)
            self._forget_if_empty(this, self.waitlist)
            self._ask_for_appointment(this)

        self.waitlist.restore()
        self._change(look, in_sweep=in_sweep)

    def _expect(self, this: Pass[R], envelope: Envelope, other_gate: str) -> None:
        """Note that a job is about to join. Its waitlist gets an appointment first, so that no outage strands it."""
        watch = this.record.waitlists.setdefault(self.waitlist.name, Watch(self.queue, other_gate))
        if watch.other_gate != other_gate:
            watch.other_gate = ""
        watch.joining[envelope.id] = this.now + timings.lease
        self._ask_for_appointment(this)

    def _watch(self, this: Pass[R]) -> Watch:
        """A record lacks the watch if it was evicted, or if 0.3.0 wrote it."""
        return this.record.waitlists.setdefault(self.waitlist.name, Watch(self.queue))

    def _heads(self, this: Pass[R], waitlist: Waitlist, most: int, blocked_by: str = "") -> list[Waiter]:
        """Return the next jobs of a waitlist, unless they could not start anyway.

        `blocked_by` is the key of the other gate, if that has just blocked a job. Sending on jobs that it would block
        too would only move the whole waitlist there and back. That job passes here again, and then sends them.
        """
        watch = this.record.waitlists.get(waitlist.name)
        if not watch or (blocked_by and watch.other_gate == blocked_by):
            return []
        if Pauses.of(self.store).still_paused(watch.queue):
            return []
        heads = waitlist.heads(most)
        if not heads:
            self._forget_if_empty(this, waitlist)
        # One that is still joining may yet go back to its broker instead, if the store's answer gets lost.
        return [waiter for waiter in heads if not (waiter.envelope and waiter.envelope.id in watch.joining)]

    def _forget_if_empty(self, this: Pass[R], waitlist: Waitlist) -> None:
        watch = this.record.waitlists.get(waitlist.name)
        if watch and not watch.joining and waitlist.is_empty():
            this.emptied.append(this.record.waitlists.pop(waitlist.name))

    def _ask_for_appointment(self, this: Pass[R]) -> None:
        watch = this.record.waitlists.get(self.waitlist.name)
        if not watch:
            return
        wanted = max(self._next_expiry(this.record) or this.now + timings.wake, this.now + timings.reconnect)
        booked = time_of(watch.appointment) if watch.appointment else 0
        # One that is long overdue tells of a lost sweep, which booking another brings back.
        if not this.now - 3 * timings.wake < booked < wanted + timings.lease:
            this.look_at = wanted

    def _change(self, step: Callable[[Pass[R]], Any], *, in_sweep: bool = False) -> Any:
        """Change the record by `step`, do what follows from that, and return the step's value.

        If this raises after the change, it is only because an appointment that the step asked for was not made.
        """
        value, this = self._write(step)
        self._send(this, in_sweep)
        if this.look_at is not None:
            self._book(this.look_at)
        return value

    def _send(self, this: Pass[R], in_sweep: bool) -> None:
        """Send the chosen jobs, and others in place of any that are refused. The rest is left to the sweep."""
        give_up = time.monotonic() + timings.renew
        try:
            for rounds in count(1):
                for watch in this.emptied:
                    self._cancel_appointment(watch.agenda, watch.appointment)
                if not this.chosen:
                    return
                front = self.sends_to_the_front
                waiters = this.chosen[::-1] if front else this.chosen
                unsent, outage = send_back(self.adapter, self.queue, waiters, front=front, may_park=in_sweep)
                if not unsent:
                    return
                goes_on = rounds < _MOST_ROUNDS and time.monotonic() < give_up
                if outage:
                    log.warning("A job of %s cannot leave the store yet. %s", self.address.job, outage)
                    if in_sweep:  # the broker has just delivered the sweep, so the fault may be that job's
                        unsent[0].waitlist.back_off(unsent[0])
                    else:
                        goes_on = False
                _, this = self._write(partial(self._replace, unsent, chooses=goes_on))
        except StoreError as error:
            log.warning("Jobs of %s wait in the store until its next sweep. %s", self.address.job, error)

    def _replace(self, unsent: list[Waiter], this: Pass[R], *, chooses: bool) -> None:
        for waiter in unsent:
            self._withdraw(this.record, waiter)
        if chooses:
            self._choose(this)

    def _book(self, at: float) -> None:
        agenda = Agenda(self.store, self.adapter, self.queue)
        entry = agenda.book(at, self.address)

        def note(this: Pass[R]) -> tuple[str, str]:
            """Return the appointment that is now one too many."""
            watch = this.record.waitlists.get(self.waitlist.name)
            if not watch:
                return agenda.name, entry
            old = watch.agenda, watch.appointment
            watch.agenda, watch.appointment = agenda.name, entry
            return ("", "") if old == (agenda.name, entry) else old

        spare, _ = self._write(note)
        self._cancel_appointment(*spare)

    def _cancel_appointment(self, agenda: str, entry: str) -> None:
        if entry:
            with suppress(StoreError):  # then it only causes a needless look
                self.store.remove_entry(agenda, entry)

    def _write(self, step: Callable[[Pass[R]], Any]) -> tuple[Any, Pass[R]]:
        def apply(record: R) -> tuple[Any, Pass[R]]:
            this = Pass(record, self.store.now())
            return step(this), this

        value, this = combined((self.store, self._record_key), apply, self._write_all)
        return value, this

    def _write_all(self, steps: Sequence[Step]) -> list[Any]:
        def apply(old: bytes | None) -> tuple[bytes, float | None, list[Any]]:
            now = self.store.now()
            record = self._decode(old, now)
            values = [step(record) for step in steps]
            # Every change writes, so that one which read a waitlist too early loses to whoever has joined it since.
            record.version = os.urandom(8).hex()
            seconds = None if record.waitlists else self._seconds_to_keep(record, now)
            return msgspec.json.encode(record), seconds, values

        return self.store.change_busy(self._record_key, apply)

    def _decode(self, stored: bytes | None, now: float) -> R:
        record = msgspec.json.decode(stored or b"{}", type=self.record_type)
        for watch in record.waitlists.values():
            watch.joining = {id: until for id, until in watch.joining.items() if until > now}
        self._expire(record, now)
        return record
