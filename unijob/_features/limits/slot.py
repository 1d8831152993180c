"""One job's dealings with its limit's key."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from unijob._adapter.base import Adapter
from unijob._features.base import digest, worker_name
from unijob._features.limits import semaphore
from unijob._features.limits.semaphore import Lease, Semaphore
from unijob._features.limits.waitlist import Waitlist
from unijob._job.limit import Limit
from unijob._serialization.envelope import Envelope
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import BrokerError, StoreError, UnsupportedOption
from unijob.store.base import Store

log = logging.getLogger("unijob")

_SENDING = 30.0
# A job that its backend has lost must not have its successors dropped for ever.
_OVERDUE = 3600.0

_held_by_callers: ContextVar[tuple[str, ...]] = ContextVar("unijob.slots", default=())


class Slot:
    def __init__(self, store: Store, job: str, limit: Limit, envelope: Envelope) -> None:
        self._store, self._job, self._limit, self._envelope = store, job, limit, envelope
        scope = f"group {limit.group}" if limit.group else f"job {job}"
        self._key = digest(store.scoped(f"{scope} {limit.key and envelope.limit_key}"))
        self._holder = f"{worker_name()}:{envelope.id}:{os.urandom(4).hex()}"

    def admit(self, is_cancelled: Callable[[str, str], bool] | None = None) -> bool:
        """`is_cancelled` takes a job's id and name. A cancelled job no longer counts as waiting."""

        def admit(state: Semaphore) -> bool:
            if is_cancelled:
                state.admitted = {id: until for id, until in state.admitted.items() if not is_cancelled(id, self._job)}
            running = {each.job for each in state.running.values() if not each.doubted}
            others = {*state.admitted, *running} - {self._envelope.id}
            if room := len(others) < self._limit.to:
                state.admitted[self._envelope.id] = self._store.now() + _SENDING
            return room

        return semaphore.change(self._store, self._key, admit)

    def confirm(self) -> None:
        """It is sent. By now it may also have ended."""
        id = self._envelope.id
        semaphore.change(self._store, self._key, lambda state: self._count(state) if id in state.admitted else None)

    def count(self) -> None:
        semaphore.change(self._store, self._key, self._count)

    def uncount(self) -> None:
        semaphore.change(self._store, self._key, lambda state: state.admitted.pop(self._envelope.id, None))

    def take(self, adapter: Adapter) -> bool:
        """Take a slot, or else leave the job in the waitlist. Inline, wait for one."""
        if adapter.in_caller and _held_by_callers.get().count(self._key) >= self._limit.to:
            raise UnsupportedOption(
                f"{self._job}: inline, it would wait for the job that enqueued it, which has its limit's slot. "
                "Configure thread:// or a broker."
            )
        while not semaphore.change(self._store, self._key, self._take):
            if not adapter.in_caller:
                self._waitlist(adapter).join(self._envelope)
                return False
            time.sleep(0.05)
        return True

    def forgo(self, adapter: Adapter) -> None:
        """The job has ended without a run. If a slot was kept for it, pass that on."""
        if kept := semaphore.change(self._store, self._key, lambda state: state.woken.pop(self._envelope.id, None)):
            self._store.remove_entry(*kept.what.split())
            self._waitlist(adapter).pass_on()

    @contextmanager
    def held(self, adapter: Adapter) -> Iterator[None]:
        token = _held_by_callers.set((*_held_by_callers.get(), self._key))
        renew = partial(semaphore.change, self._store, self._key, self._renew)
        try:
            with Periodic(f"Renewing a slot of {self._job}", renew, timings.renew):
                yield
        finally:
            _held_by_callers.reset(token)
            try:
                self._waitlist(adapter).pass_on(self._holder)
            except (StoreError, BrokerError) as error:
                log.warning("A slot of %s is passed on only when its lease runs out. %s", self._job, error)

    def _take(self, state: Semaphore) -> bool:
        kept = state.woken.pop(self._envelope.id, None)
        if kept:  # its waker does this too, but perhaps too late to keep another from waking it again
            self._store.remove_entry(*kept.what.split())
        free = len(state.running) + (0 if kept else len(state.woken)) < self._limit.to
        if free:
            self._renew(state)
            # Its lease counts for it now. That runs out by itself, should the store be down when the job ends.
            state.admitted.pop(self._envelope.id, None)
        else:
            self._count(state)
        return free

    def _renew(self, state: Semaphore) -> None:
        state.running[self._holder] = Lease(self._envelope.id, self._store.now() + timings.lease)

    def _count(self, state: Semaphore) -> None:
        if self._limit.on_conflict == "discard":
            due = self._envelope.run_at
            state.admitted[self._envelope.id] = max(due.timestamp() if due else 0, self._store.now()) + _OVERDUE

    def _waitlist(self, adapter: Adapter) -> Waitlist:
        return Waitlist.of(self._store, adapter, self._key, self._envelope.queue, self._job, self._limit.to)
