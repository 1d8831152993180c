"""Running at most so many jobs at once for a key."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from unijob._config.registry import Declaration
from unijob._features.base import StoreMiddleware, best_effort, key_of, store_for, with_key
from unijob._features.gates.keys import limit_keys, rate_keys
from unijob._features.limits.discarding import StandIns
from unijob._features.limits.renewing import renewing
from unijob._features.limits.semaphore import Semaphore
from unijob._features.rates.pacer import Pacer
from unijob._features.unfinished import unfinished
from unijob._hooks import context
from unijob._hooks.events import emit
from unijob._job.outcome import Outcome
from unijob._middleware import Batch, Execution
from unijob._serialization.envelope import Envelope
from unijob.errors import EnqueueError, UnsupportedOption
from unijob.store.base import Store

log = logging.getLogger("unijob")

_held_by_callers: ContextVar[tuple[str, ...]] = ContextVar("unijob.slots", default=())


class Limits(StoreMiddleware):
    option = "limit"

    def fields(self, job: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        limit = job.options.limit
        assert limit
        fields = {}
        if limit.key:
            fields["limit_key"] = key_of(limit.key, job, args, kwargs)
        if limit.on_conflict == "discard" and (context_key := context.current_key(job.name)):
            fields["context_key"] = context_key
        return fields

    def around_send(self, batch: Batch, proceed: Callable[[], None]) -> None:
        """Drop the jobs that others stand in for. With the store down none is, and the worker holds the limit."""
        admitted: list[tuple[Envelope, StandIns]] = []
        with best_effort("noted as sent", batch):
            for store, job, envelope in self.ours_in(batch, batch.envelopes):
                every_key = StandIns.of(store, batch.adapter, job, envelope)
                if _admit(every_key):
                    admitted += [(envelope, stand_ins) for stand_ins in every_key]
                else:
                    batch.drop(envelope)
                    emit("discarded", envelope)
        confirmed: frozenset[str] = frozenset()
        try:
            proceed()
            confirmed = frozenset(envelope.id for envelope, _ in admitted)
        except EnqueueError as error:
            confirmed = error.confirmed
            raise
        finally:
            if not batch.store_is_down:
                with best_effort("noted as sent", batch):
                    for envelope, stand_ins in admitted:
                        if envelope.id in confirmed:
                            stand_ins.note_sent()
                        else:
                            stand_ins.remove()

    def run(self, store: Store, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        job, adapter = execution.job, execution.adapter
        assert job.options.limit
        envelope = with_key(execution, "limit_key", job.options.limit.key)
        for stand_ins in StandIns.of(store, adapter, job, envelope):
            stand_ins.note_taken()
        claim = _Claim(store, execution)
        try:
            if not claim.take():
                return Outcome("blocked", envelope)
            with claim.held():
                outcome = proceed()
            claim.blocked_by_its_rate = outcome.kind == "blocked"
            if outcome.runs_again and execution.started:
                with best_effort("noted as waiting"):  # before its slot is free, so that no new job slips in
                    for stand_ins in StandIns.of(store, adapter, job, outcome.envelope.begun()):
                        stand_ins.note_sending()
            return outcome
        finally:
            claim.release()

    def after_run(self, execution: Execution, outcome: Outcome) -> None:
        store = store_for(execution.adapter)
        if not store:
            return
        blocked = outcome.kind == "blocked"
        with best_effort(f"noted as {outcome.kind}"):
            for stand_ins in StandIns.of(store, execution.adapter, execution.job, outcome.envelope):
                if outcome.runs_again:
                    if not execution.started:
                        stand_ins.note_sending()
                elif not blocked:
                    stand_ins.remove()
            if not execution.started:
                # A job that has ended may be the one that others were left waiting for, whatever else is coming.
                pacers = Pacer.all(store, execution.adapter, execution.job, execution.envelope) if blocked else []
                for semaphore in _semaphores(store, execution):
                    semaphore.forgo(execution.envelope, lambda: any(pacer.expects_a_job() for pacer in pacers))

    def after_store(self, execution: Execution, outcome: Outcome) -> None:
        store = store_for(execution.adapter)
        if store and outcome.runs_again:
            with best_effort("noted as sent"):
                for stand_ins in StandIns.of(store, execution.adapter, execution.job, outcome.envelope):
                    stand_ins.note_sent()


def _admit(every_key: list[StandIns]) -> bool:
    for position, stand_ins in enumerate(every_key):
        if not stand_ins.admit():
            for earlier in every_key[:position]:
                earlier.remove()
            return False
    return True


def _semaphores(store: Store, execution: Execution) -> list[Semaphore]:
    job, envelope = execution.job, execution.envelope
    assert job.options.limit
    return [
        Semaphore.of(store, execution.adapter, key, envelope.queue, job.name, job.options.limit.to)
        for key in limit_keys(store, job, envelope)
    ]


class _Claim:
    """The slots of one run. There is one for each of the job's names."""

    def __init__(self, store: Store, execution: Execution) -> None:
        self._job, self._envelope = execution.job, execution.envelope
        self._semaphores = _semaphores(store, execution)
        self._taken: list[Semaphore] = []
        self._holder = os.urandom(6).hex()  # short, since every change of a limit carries all its leases
        self._rate = " ".join(rate_keys(store, self._job, self._envelope))
        self._has_run = False
        self.blocked_by_its_rate = False

    def take(self) -> bool:
        """Take them all, or else leave the job in a waitlist."""
        for semaphore in self._semaphores:
            address = semaphore.address
            if semaphore.adapter.in_caller and _held_by_callers.get().count(address.key) >= address.size:
                raise UnsupportedOption(
                    f"{self._job.name}: inline, it would wait for the job that enqueued it, which has its limit's "
                    "slot. Configure thread:// or a broker."
                )
            self._taken.append(semaphore)  # a write that got no answer may have been made
            if not semaphore.take(self._holder, self._envelope, self._rate):
                self._taken.pop()
                return False
        return True

    @contextmanager
    def held(self) -> Iterator[None]:
        keys = [semaphore.address.key for semaphore in self._taken]
        self._has_run = True
        token = _held_by_callers.set((*_held_by_callers.get(), *keys))
        try:
            with renewing(f"Renewing a slot of {self._job.name}", self._renew):
                yield
        finally:
            _held_by_callers.reset(token)

    def release(self) -> None:
        blocked_by = self._rate if self.blocked_by_its_rate else ""
        # The last first, so that a job which is woken for the first finds the others free.
        for semaphore in reversed(self._taken):
            release = partial(semaphore.release, self._holder, blocked_by)
            if not unfinished.get().write((self._holder, semaphore.address.key), release) and self._has_run:
                log.warning("A slot of %s is passed on once the store answers again.", self._job.name)

    def _renew(self) -> None:
        for semaphore in self._taken:
            semaphore.renew(self._holder, self._envelope)
