"""One key of a limit: who runs, and who is next.

A job that finds no slot joins a waitlist. Whoever frees a slot sends the first of those back to the broker, and the
slot is kept for that job meanwhile.
"""

import time
from collections.abc import Callable
from functools import partial

import msgspec

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Consuming, implements
from unijob._config import registry
from unijob._config.settings import settings
from unijob._features.base import ROUTED, digest, home
from unijob._features.gates.agenda import Appointment
from unijob._features.gates.gate import ALL_AT_ONCE, Gate, GateRecord, Pass
from unijob._features.pause.pauses import Pauses
from unijob._features.waitlist import Waiter, Waitlist
from unijob._serialization.envelope import Envelope
from unijob._timings import timings
from unijob.store.base import Store

_KEPT = 7 * 24 * 3600.0  # while jobs run, the record has to outlast any outage
_INLINE_POLL = 0.05


class Lease(msgspec.Struct, omit_defaults=True):
    """A slot in which a job runs."""

    job: str
    until: float
    doubted: float | None = None
    """When it was first seen to have run out."""
    context: str | None = None
    process: str = ""
    """On a stock worker, the name under which its process shows that it lives, should the job hold the GIL."""


class Promise(msgspec.Struct, omit_defaults=True):
    """A slot that is kept for a job on its way from a waitlist."""

    what: str
    """That waitlist and the job's entry."""
    until: float
    queue: str = ""


class Slots(GateRecord):
    running: dict[str, Lease] = {}
    """By holder, which is a random name for one run."""
    woken: dict[str, Promise] = {}
    """By job."""
    admitted: dict[str, float] = {}
    """By job, until when it counts for `on_conflict="discard"`. Only 0.3.0 adds to it."""


class Semaphore(Gate[Slots]):
    """A key has a waitlist for each backend, queue and `to`, so that no job waits behind one that cannot go on."""

    record_type = Slots
    sends_to_the_front = True  # a woken job has been through its queue once

    @staticmethod
    def of(store: Store, adapter: Adapter, key: str, queue: str, job: str, to: int) -> "Semaphore":
        waitlist = f"{key}:{home(store, adapter)}:{digest(queue)[:8]}:{to}"
        return Semaphore(store, adapter, queue, Appointment("limit", key, waitlist, job, to))

    @staticmethod
    def at(store: Store, adapter: Adapter, queue: str, address: Appointment) -> "Semaphore":
        """Return the semaphore of an appointment, under today's options."""
        to = address.size
        if job := registry.find(address.job):
            to = job.options.limit.to if job.options.limit else ALL_AT_ONCE
        if _home_of(address.waitlist) != home(store, adapter):  # it is from other settings, where the key may differ
            to = ALL_AT_ONCE
        return Semaphore(store, adapter, queue, msgspec.structs.replace(address, size=to))

    def take(self, holder: str, envelope: Envelope, rate: str) -> bool:
        """Take a slot, or else leave the job in the waitlist. Inline, wait for one. `rate` is its rate's key."""
        while not self._change(partial(self._take, holder, self._show_process(), envelope, rate)):
            if not self.adapter.in_caller:
                self.join(envelope)
                return False
            time.sleep(_INLINE_POLL)
        return True

    def renew(self, holder: str, envelope: Envelope) -> None:
        self._change(partial(self._lease, holder, self._show_process(), envelope))

    def release(self, holder: str, blocked_by: str = "") -> None:
        """Free a slot, and wake as many jobs as there is room for. `blocked_by` is the rate that blocked its job."""

        def release(this: Pass[Slots]) -> None:
            this.record.running.pop(holder, None)
            self._choose(this, blocked_by=blocked_by)

        self._change(release)

    def forgo(self, envelope: Envelope, rate_sends_one: Callable[[], bool]) -> None:
        """Pass on the slot that was kept for a job which has come to a worker, and has not started.

        Jobs are also left waiting here while their rate would block them, and there while this limit would. So if
        nothing is under way on either side, one has to be woken.
        """

        def forgo(this: Pass[Slots]) -> None:
            self._redeem(this.record, envelope)
            self._choose(this)

        slots = self.read()
        if envelope.id in slots.woken or envelope.id in slots.admitted:
            self._change(forgo)
        elif slots.waitlists and not (slots.running or slots.woken or rate_sends_one()):
            self._change(partial(self._choose, most=1))

    def _take(self, holder: str, process: str, envelope: Envelope, rate: str, this: Pass[Slots]) -> bool:
        slots = this.record
        was_woken = self._redeem(slots, envelope)
        self._break_paused_promises(slots)
        promised_to_others = 0 if was_woken else len(slots.woken)
        if len(slots.running) + promised_to_others >= self.address.size:
            if not self.adapter.in_caller:
                self._expect(this, envelope, rate)
            return False
        self._lease(holder, process, envelope, this)
        if envelope.rate_turn and not was_woken:
            # The jobs behind it may have been left here while it waited for its rate. Now the next can wait there.
            self._choose(this, most=1)
        return True

    def _redeem(self, slots: Slots, envelope: Envelope) -> bool:
        """Note that a job has arrived, and return whether a slot was kept for it."""
        slots.admitted.pop(envelope.id, None)
        promise = slots.woken.pop(envelope.id, None)
        if promise:  # its waker does this too, but perhaps too late to keep another from waking it again
            self.store.remove_entry(*promise.what.split())
        return promise is not None

    def _break_paused_promises(self, slots: Slots) -> None:
        """A job whose queue was paused on its way will not come, and others can use its slot."""
        if slots.woken:
            pauses = Pauses.of(self.store)
            slots.woken = {
                id: promise
                for id, promise in slots.woken.items()
                if not (promise.queue and pauses.still_paused(promise.queue))
            }

    def _show_process(self) -> str:
        """`unijob worker` needs none of this, since the process that renews its leases runs no job."""
        if self.adapter.in_process or implements(self.adapter, Consuming):
            return ""
        return self.store.presence.show()

    def _lease(self, holder: str, process: str, envelope: Envelope, this: Pass[Slots]) -> None:
        until = this.now + timings.lease
        this.record.running[holder] = Lease(envelope.id, until, context=envelope.context_key, process=process)

    def _choose(self, this: Pass[Slots], *, blocked_by: str = "", most: int = ALL_AT_ONCE) -> None:
        slots = this.record
        self._break_paused_promises(slots)
        on_their_way = {promise.what for promise in slots.woken.values()}
        candidates: list[tuple[Waiter, int]] = []
        for name in list(slots.waitlists):
            to = self._to_of(name)
            if self._can_send(name) and to > len(slots.running) + len(slots.woken):
                wanted = min(to - len(slots.running), most + len(slots.woken))
                heads = self._heads(this, Waitlist(self.store, name), wanted, blocked_by)
                candidates += [(waiter, to) for waiter in heads if _describe(waiter) not in on_their_way]
        for waiter, to in sorted(candidates, key=lambda candidate: candidate[0].entry):
            if to > len(slots.running) + len(slots.woken) and len(this.chosen) < most:
                this.chosen.append(waiter)
                queue = slots.waitlists[waiter.waitlist.name].queue
                slots.woken[_job_id(waiter)] = Promise(_describe(waiter), this.now + timings.lease, queue)

    def _withdraw(self, record: Slots, waiter: Waiter) -> None:
        record.woken.pop(_job_id(waiter), None)

    def _to_of(self, waitlist: str) -> int:
        return self.address.size if waitlist == self.waitlist.name else int(waitlist.rpartition(":")[2])

    def _can_send(self, waitlist: str) -> bool:
        """Return whether this worker can reach the backend of that waitlist's jobs."""
        if waitlist == self.waitlist.name or settings().backends:
            return True
        return _home_of(waitlist) in (home(self.store, self.adapter), ROUTED)

    def _expire(self, record: Slots, now: float) -> None:
        # After the store has been down, every lease has run out. So one is first doubted, and its holder may renew it.
        for holder, lease in list(record.running.items()):
            if lease.until >= now:
                continue
            if lease.process and self.store.presence.vouches_for(lease.process, now - lease.until):
                lease.doubted = None
            elif lease.doubted is None:
                lease.doubted = now
            elif lease.doubted + timings.slot_grace <= now:
                del record.running[holder]
        record.woken = {id: promise for id, promise in record.woken.items() if promise.until > now}
        record.admitted = {id: until for id, until in record.admitted.items() if until > now}

    def _next_expiry(self, record: Slots) -> float | None:
        ends = [promise.until for promise in record.woken.values()]
        for lease in record.running.values():
            ends.append(lease.until if lease.doubted is None else lease.doubted + timings.slot_grace)
        return min(ends, default=None)

    def _seconds_to_keep(self, record: Slots, now: float) -> float:
        if record.running:
            return _KEPT
        ends = [*record.admitted.values(), *(promise.until for promise in record.woken.values())]
        return max(ends, default=now) - now


def _home_of(waitlist: str) -> str:
    return waitlist.partition(":")[2].partition(":")[0]


def _describe(waiter: Waiter) -> str:
    return f"{waiter.waitlist.name} {waiter.entry}"


def _job_id(waiter: Waiter) -> str:
    return waiter.envelope.id if waiter.envelope else waiter.entry
