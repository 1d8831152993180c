"""Storing a flow before it starts, passing values to its jobs, and going on when one has ended."""

import logging
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from unijob._adapter.base import Adapter
from unijob._config.settings import settings
from unijob._features.base import best_effort, control_message, waiting_for_the_store
from unijob._features.cancel.requests import is_cancelled
from unijob._features.flows import starting
from unijob._features.flows.advancing import Advance, show_parked
from unijob._features.flows.cancelling import CANCELLED, end_cancelled
from unijob._features.flows.control import NOT_NOW, handler, with_unnoted
from unijob._features.flows.plan import FLOW, Ending, Gone, Plan
from unijob._features.pause.control import forget_copy, keep_copy
from unijob._job.outcome import Outcome
from unijob._middleware import Batch, Execution, Middleware
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob._timings import timings
from unijob.errors import (
    BrokerError,
    ConfigurationError,
    EnqueueError,
    FlowError,
    MissingKey,
    StoreError,
    UnreadableMessage,
)

log = logging.getLogger("unijob")

ENDED = "unijob.flow.ended"


class Ended(msgspec.Struct):
    """What a flow is to hear of one of its jobs."""

    job_id: str
    ending: Ending
    holds: bool
    """Whether the job is parked, so that its flow waits for a retry or a discard."""


def _end_late(message: Envelope, plan: Plan, at: int, adapter: Adapter) -> None:
    _tell(plan, at, adapter, msgspec.json.decode(message.arguments, type=Ended))


class Flows(Middleware):
    control_messages = {FLOW: handler(starting.start), ENDED: handler(_end_late), CANCELLED: handler(end_cancelled)}

    def applies_to(self, envelope: Envelope) -> bool:
        return envelope.flow is not None

    def around_send(self, batch: Batch, proceed: Callable[[], None]) -> None:
        """The plan is stored only now, so that a transaction which rolls back leaves nothing behind."""
        adapter = batch.adapter
        starts = [each for each in batch.envelopes if each.job == FLOW and not each.sealed]
        unfinished, stored_here = [], []
        try:
            for message in starts:
                batch.drop(message)
                plan, _ = Plan.of(message)
                if not starting.is_stored(plan):
                    if starting.has_ended(plan):
                        continue
                    stored_here.append(message)
                    starting.store_the_plan(message, plan)
                unfinished.append(starting.without_draft(message))
            if not adapter.in_caller:
                for message in unfinished:
                    keep_copy(adapter, message)
                batch.envelopes = [*batch.envelopes, *unfinished]
            proceed()
        except StoreError:  # it would not take the withdrawal either
            raise
        except Exception as error:
            for message in stored_here:
                _withdraw(adapter, message, error)
            raise
        if adapter.in_caller:
            for message in unfinished:
                plan, _ = Plan.of(message)
                Advance(plan, adapter, 0).start()

    def around_run(self, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        envelope = execution.envelope
        try:
            plan, at = Plan.of(envelope)
            ending = plan.ending(at)
            if ending and ending.by:  # the flow has heard of its cancel, and the job's other features hear of it now
                return Outcome("cancelled", envelope)
            if ending:
                return Outcome("discarded", envelope, repeated=True)
            try:
                execution.envelope = plan.with_value(envelope, at)
            except Gone:
                return _without_its_plan(plan, envelope)
        except StoreError as error:
            return waiting_for_the_store(execution, error)
        except (FlowError, ConfigurationError, MissingKey) as error:
            return Outcome.of("parked", envelope, error.with_traceback(None))
        return proceed()

    def before_start(self, execution: Execution) -> None:
        _note_running(execution, running=True)

    def amend(self, execution: Execution, outcome: Outcome) -> Outcome:
        """A value stays in the store, and out of the job's message, until the job is parked and its flow goes on."""
        envelope = outcome.envelope.replace(arguments=execution.delivered.arguments)
        if outcome.kind == "parked" and not envelope.sealed:
            with suppress(Gone, *NOT_NOW):
                plan, at = Plan.of(envelope)
                envelope = plan.as_parked(envelope, at)
        return replace(outcome, envelope=envelope)

    def after_run(self, execution: Execution, outcome: Outcome) -> None:
        delivered, adapter = execution.delivered, execution.adapter
        holds = outcome.kind == "parked" and bool(outcome.envelope.flow) and not adapter.in_caller
        has_run = execution.started or outcome.kind == "retried"  # the report of a crash starts nothing
        if holds or (outcome.runs_again and has_run):
            _note_running(execution, running=False)
        if outcome.kind not in ("succeeded", "discarded", "cancelled", "parked"):
            return
        state = "failed" if outcome.kind == "parked" else outcome.kind
        ended = Ended(delivered.id, Ending(state, outcome.result, outcome.error), holds)
        plan = None
        try:
            plan, at = Plan.of(delivered)
            _tell(plan, at, adapter, ended)
        except NOT_NOW as error:
            if adapter.in_caller:
                raise
            log.warning("The flow of %s[%s] goes on later. %s", delivered.job, delivered.id, error)
            late = control_message(ENDED, adapter, delivered.queue, timings.store_retry, ended)
            late = late.replace(flow=delivered.flow).versioned()
            if plan:
                late = with_unnoted(late, plan)
            keep_copy(adapter, late)
            execution.follow_ups.append(late)

    def before_retry(self, envelope: Envelope) -> None:
        if envelope.flow and settings().opened_store:
            plan, at = Plan.of(envelope)
            plan.store.vet()
            plan.note_parked(at, None)
            with suppress(MissingKey):
                show_parked(plan)

    def before_discard(self, parked: Parked, adapter: Adapter, *, cancelled: bool) -> None:
        try:
            envelope = Envelope.loads(parked.payload)
        except UnreadableMessage:
            return
        if envelope.flow and settings().opened_store:
            self.before_retry(envelope)
            ending = Ending("cancelled" if cancelled else "discarded", error=settings().keys.error_of(parked))
            _tell(*Plan.of(envelope), adapter, Ended(envelope.id, ending, holds=False))


def _withdraw(adapter: Adapter, message: Envelope, error: Exception) -> None:
    if isinstance(error, BrokerError) and message.id in error.confirmed:
        return
    refusal = error.refusal if isinstance(error, EnqueueError) else None
    refused = refusal is not None and message.id in refusal.refused
    forget_copy(adapter, message)
    with best_effort("withdrawn"):
        plan, _ = Plan.of(message)
        starting.withdraw(plan, may_arrive=not refused)


def _without_its_plan(plan: Plan, envelope: Envelope) -> Outcome:
    """A cancelled member may come long after its flow has ended, and that flow's result has expired."""
    if is_cancelled(plan.store, envelope.id, job=envelope.job, enqueued_at=None, flow=envelope.flow):
        return Outcome("cancelled", envelope)
    if starting.has_ended(plan):
        return Outcome("discarded", envelope, repeated=True)
    raise FlowError(starting.MISSING) from None


def _note_running(execution: Execution, *, running: bool) -> None:
    """A cancel goes by this note. Where that is wrong, the flow hears of a cancel a little early, or late."""
    if execution.adapter.in_caller:
        return
    with suppress(StoreError, ConfigurationError):
        plan, at = Plan.of(execution.delivered)
        plan.note_running(at, running=running)


def _tell(plan: Plan, at: int, adapter: Adapter, ended: Ended) -> None:
    plan.store.vet()
    advance = Advance(plan, adapter, at)
    if ended.holds:
        advance.park(ended.job_id, ended.ending.error)
    else:
        advance.end(ended.ending)
