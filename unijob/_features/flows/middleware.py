"""Storing a flow before it starts, passing values to its jobs, and going on when one has ended."""

import logging
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config.settings import settings
from unijob._features.base import control_message, later, waiting_for_the_store
from unijob._features.flows.advancing import Advance, show_parked
from unijob._features.flows.plan import FLOW, KEPT_UNFINISHED, Draft, Ending, Gone, Plan
from unijob._features.results import records
from unijob._job.outcome import Outcome
from unijob._middleware import Batch, Execution, Middleware
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure, Parked
from unijob._serialization.previous import takes_previous, with_previous
from unijob._timings import timings
from unijob.errors import (
    BrokerError,
    ConfigurationError,
    FlowError,
    MissingKey,
    StoreError,
    UnreadableMessage,
    UnsupportedOption,
)

log = logging.getLogger("unijob")

ENDED = "unijob.flow.ended"

_NO_ARGUMENTS = msgspec.Raw(b"[[],{}]")
_NOT_NOW = (StoreError, BrokerError, ConfigurationError, MissingKey, UnsupportedOption)
_MISSING = "its flow is not in this worker's store; give every worker the same store=, and retry it"


class Ended(msgspec.Struct):
    """What a flow is to hear of one of its jobs."""

    job_id: str
    ending: Ending
    holds: bool
    """Whether the job is parked, so that its flow waits for a retry or a discard."""


def without_draft(start: Envelope) -> Envelope:
    return start.replace(arguments=_NO_ARGUMENTS)


def _start(message: Envelope, adapter: Adapter) -> None:
    try:
        if not _store_the_plan(settings().keys.open(message)):
            return
        if (plan := _place(message)[0]).exists():
            Advance(plan, adapter, 0).start()
        else:
            adapter.park(Parked.of(message, Failure.of(FlowError(_MISSING))))
    except _NOT_NOW as error:
        log.warning("A flow cannot start yet. %s", error)
        adapter.resend([later(message, timings.store_retry)])


def _end_late(message: Envelope, adapter: Adapter) -> None:
    try:
        _tell(message, adapter, msgspec.json.decode(settings().keys.open(message).arguments, type=Ended))
    except msgspec.DecodeError:
        return
    except _NOT_NOW as error:
        log.warning("A flow cannot go on yet. %s", error)
        adapter.resend([later(message, timings.store_retry)])


class Flows(Middleware):
    envelope_field = "flow"
    control_messages = {FLOW: _start, ENDED: _end_late}

    def around_send(self, batch: Batch, proceed: Callable[[], None]) -> None:
        """The plan is stored only now, so that a transaction which rolls back leaves nothing behind."""
        at_once = batch.adapter.in_caller or batch.adapter.shares_callers_state
        starts = [each for each in batch.envelopes if each.job == FLOW and not each.sealed]
        unfinished = [start for start in starts if _store_the_plan(start)]
        for start in starts:
            batch.drop(start)
        batch.envelopes = [*batch.envelopes, *map(without_draft, [] if at_once else unfinished)]
        proceed()
        for start in unfinished if at_once else ():
            Advance(_place(start)[0], batch.adapter, 0).start()

    def around_run(self, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        envelope = execution.envelope
        try:
            plan, at = _place(envelope)
            if plan.ending(at):
                return Outcome("discarded", envelope, repeated=True)
            try:
                execution.envelope = _with_its_value(envelope, plan, at)
            except Gone:
                if _has_ended(plan):
                    return Outcome("discarded", envelope, repeated=True)
                raise FlowError(_MISSING) from None
        except StoreError as error:
            return waiting_for_the_store(execution, error)
        except (FlowError, ConfigurationError, MissingKey) as error:
            return Outcome.of("parked", envelope, error.with_traceback(None))
        return proceed()

    def amend(self, execution: Execution, outcome: Outcome) -> Outcome:
        """A value stays in the store, and out of the job's message, until the job is parked and its flow goes on."""
        envelope = outcome.envelope.replace(arguments=execution.delivered.arguments)
        if outcome.kind == "parked" and not envelope.sealed:
            with suppress(Gone, FlowError, *_NOT_NOW):
                plan, at = _place(envelope)
                if plan.node(at).tolerated:
                    envelope = _with_its_value(envelope, plan, at).replace(flow=None).versioned()
        return replace(outcome, envelope=envelope)

    def after_run(self, execution: Execution, outcome: Outcome) -> None:
        if outcome.kind not in ("succeeded", "discarded", "cancelled", "parked"):
            return
        delivered, adapter = execution.delivered, execution.adapter
        holds = outcome.kind == "parked" and bool(outcome.envelope.flow) and not adapter.in_caller
        state = "failed" if outcome.kind == "parked" else outcome.kind
        ended = Ended(delivered.id, Ending(state, outcome.result, outcome.error), holds)
        try:
            _tell(delivered, adapter, ended)
        except _NOT_NOW as error:
            if adapter.in_caller or adapter.shares_callers_state:
                raise
            log.warning("The flow of %s[%s] goes on later. %s", delivered.job, delivered.id, error)
            late = control_message(ENDED, adapter, delivered.queue, timings.store_retry, ended)
            execution.follow_ups.append(late.replace(flow=delivered.flow).versioned())

    def before_retry(self, envelope: Envelope) -> None:
        if envelope.flow and settings().opened_store:
            plan, at = _place(envelope)
            plan.store.vet()
            plan.note_parked(at, None)
            with suppress(MissingKey):
                show_parked(plan)

    def before_discard(self, parked: Parked, adapter: Adapter, *, cancelled: bool) -> None:
        with suppress(UnreadableMessage):
            if (envelope := Envelope.loads(parked.payload)).flow and settings().opened_store:
                self.before_retry(envelope)
                ending = Ending("cancelled" if cancelled else "discarded", error=settings().keys.error_of(parked))
                _tell(envelope, adapter, Ended(envelope.id, ending, holds=False))


def _place(envelope: Envelope) -> tuple[Plan, int]:
    id, _, at = (envelope.flow or ":0").partition(":")
    return Plan(settings().require_store("A flow"), id), int(at)


def _tell(member: Envelope, adapter: Adapter, ended: Ended) -> None:
    plan, at = _place(member)
    plan.store.vet()
    advance = Advance(plan, adapter, at)
    advance.park(ended.job_id, ended.ending.error) if ended.holds else advance.end(ended.ending)


def _store_the_plan(start: Envelope) -> bool:
    """Unless it is there, or the message no longer carries it. Returns False for a flow that has ended already."""
    if (plan := _place(start)[0]).exists():
        return True
    if _has_ended(plan):
        return False
    for draft in msgspec.json.decode(start.arguments, type=tuple[list[Draft], object])[0]:
        now = _clock.now()
        waiting = records.Record(
            job=FLOW, state="waiting", changed_at=now, kept_until=now + KEPT_UNFINISHED, enqueued_at=start.enqueued_at
        )
        records.write(plan.store, plan.id, waiting)
        plan.create(draft)
    return True


def _has_ended(plan: Plan) -> bool:
    return bool((record := records.read(plan.store, plan.id)) and record.state in records.FINISHED)


def _with_its_value(envelope: Envelope, plan: Plan, at: int) -> Envelope:
    previous = plan.node(at).previous
    if previous is None or not takes_previous(envelope.arguments):
        return envelope
    [before] = plan.endings([previous])
    if not isinstance(before.value, str):
        raise FlowError(f"the value that it takes was not kept. {before.value and before.value.message}")
    return envelope.replace(arguments=with_previous(envelope.arguments, before.value))
