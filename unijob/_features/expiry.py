"""Discarding a job that has not begun its first run in time.

A job that has begun is sent on without its expiry. But when a stock worker is killed, its broker hands out the very
same message again, so there the store is told of the beginning.
"""

from collections.abc import Callable

from msgspec.structs import replace

from unijob import _clock
from unijob._features.base import best_effort, store_for, waiting_for_the_store
from unijob._job.outcome import Outcome
from unijob._middleware import Execution, Middleware
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob.errors import JobExpired, StoreError
from unijob.store.base import Store

_KEPT = 365 * 86_400.0  # the record is deleted as its job ends, unless that is purged or the store is down just then


class Expiry(Middleware):
    checks_start = True

    def applies_to(self, envelope: Envelope) -> bool:
        return envelope.expires_at is not None

    def around_run(self, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        envelope = execution.envelope
        assert envelope.expires_at
        if _clock.now() > envelope.expires_at:
            try:
                if not _has_begun(execution):
                    return _expired(envelope)
            except StoreError as error:
                return waiting_for_the_store(execution, error)
            execution.envelope = envelope.begun()
        try:
            return proceed()
        except _ExpiredMeanwhile:
            return _expired(envelope)

    def before_start(self, execution: Execution) -> None:
        store, expires_at = _store_of_beginnings(execution), execution.envelope.expires_at
        if not (store and expires_at):
            return
        had_begun = execution.envelope.crashes > 0
        with best_effort("noted as begun"):
            had_begun |= store.change(_key(execution), lambda old: (b"begun", _KEPT, old is not None))
        if not had_begun and _clock.now() > expires_at:  # the store was slow
            raise _ExpiredMeanwhile

    def amend(self, execution: Execution, outcome: Outcome) -> Outcome:
        """A job that has begun no longer expires. A stopping worker may hand one back that has not."""
        if outcome.host_knows and outcome.runs_again:
            return outcome  # a bridged task's retry is a new message, with the expiry that its host gave it
        envelope = outcome.envelope
        checkpointed = envelope.resumptions != execution.delivered.resumptions
        handed_back = outcome.kind == "interrupted" and not checkpointed and not envelope.alone
        if envelope.crashes or (execution.started and not handed_back):
            return replace(outcome, envelope=envelope.begun())
        return outcome

    def after_store(self, execution: Execution, outcome: Outcome) -> None:
        still_expires = outcome.envelope.expires_at and (outcome.runs_again or outcome.kind == "blocked")
        if still_expires and not execution.started:
            return  # an earlier delivery may have begun, and only the store knows
        if store := _store_of_beginnings(execution):
            with best_effort("noted as ended"):
                store.change(_key(execution), lambda old: (b"", 0, None))


class _ExpiredMeanwhile(Exception):
    pass


def _expired(envelope: Envelope) -> Outcome:
    expired = JobExpired(f"it expired at {envelope.expires_at:%Y-%m-%d %H:%M:%S} UTC, before its first run")
    return Outcome("discarded", envelope, Failure.of(expired))


def _has_begun(execution: Execution) -> bool:
    if execution.envelope.crashes:
        return True
    if store := _store_of_beginnings(execution):
        return store.read(_key(execution)) is not None
    # The worker before may only have fetched it ahead. But a job that is half done must not be discarded.
    return bool(execution.redelivered)


def _store_of_beginnings(execution: Execution) -> Store | None:
    if execution.redelivered is None or execution.adapter.in_process:
        return None
    return store_for(execution.adapter)


def _key(execution: Execution) -> str:
    return f"begun:{execution.envelope.id}"
