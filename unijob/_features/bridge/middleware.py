"""What a host's worker did around a task: it starts some only once, and hears of every end."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from msgspec import structs

from unijob._adapter.bridge import Stop
from unijob._config import registry
from unijob._features.base import best_effort, later, store_for, waiting_for_the_store
from unijob._features.bridge import running, starts
from unijob._features.bridge.content import content_of
from unijob._features.bridge.running import RunningTask
from unijob._features.bridge.tasks import BridgedTask
from unijob._features.cancel.requests import Requests
from unijob._job.outcome import Outcome
from unijob._middleware import Execution, Middleware, Role
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob._timings import timings
from unijob.errors import JobCrashed, StoreError
from unijob.store.base import Store

log = logging.getLogger("unijob")

_STOPS = {
    "JobExpired": Stop.EXPIRED,
    "JobTimeout": Stop.TIMED_OUT,
    "JobCrashed": Stop.KILLED,
    "UnknownJob": Stop.UNKNOWN,
}


def revocation_of(id: str) -> str:
    """The target of a cancel that leaves a running task alone."""
    return f"revoked:{id}"


class Bridged(Middleware):
    def applies_to(self, envelope: Envelope) -> bool:
        return envelope.bridge is not None

    def around_run(self, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        task, envelope = execution.job, execution.envelope
        assert isinstance(task, BridgedTask)
        for refusal in task.refusals(execution.adapter):
            return Outcome.of("parked", envelope, refusal)
        if _needs_a_store(execution) and not store_for(execution.adapter):
            return Outcome.of("parked", envelope, task.cannot_tell(execution.adapter))
        if task.at_most_once and envelope.crashes:
            return _cut_off(envelope)
        if task.options.timeout and not envelope.timeout:  # its sender knew only its name
            execution.envelope = envelope.replace(timeout=task.options.timeout)
        token = running.redelivered.set(bool(execution.redelivered))
        try:
            return proceed()
        except _Revoked:
            return Outcome("cancelled", envelope)
        except starts.StartedBefore as before:
            execution.started = True
            if before.ended:
                return Outcome("discarded", envelope, repeated=True, host_knows=True)
            return _cut_off(envelope)
        except StoreError as error:
            if execution.started:
                raise
            return waiting_for_the_store(execution, error)
        finally:
            running.redelivered.reset(token)

    def before_start(self, execution: Execution) -> None:
        if not execution.store:
            return
        requests = Requests.of(execution.store)
        revocation = revocation_of(execution.envelope.id)
        if requests.has(revocation):
            with best_effort("noted as revoked"):
                requests.met(revocation)
            raise _Revoked
        if store := _store_of_starts(execution):
            starts.claim(store, execution.delivered)

    def amend(self, execution: Execution, outcome: Outcome) -> Outcome:
        task = execution.job
        if outcome.host_knows and (outcome.kind == "succeeded" or outcome.runs_again):
            return outcome
        if isinstance(task, BridgedTask) and task.at_most_once and outcome.runs_again:
            if outcome.never_began and not (execution.started and _needs_a_store(execution)):
                return outcome
            if outcome.never_began:  # its start is noted in the store already, so it needs a new message
                envelope = outcome.envelope.replace(resumptions=outcome.envelope.resumptions + 1)
                return structs.replace(outcome, envelope=envelope, unsettled=None)
            if execution.started or outcome.envelope.crashes:
                outcome = _cut_off(outcome.envelope)
        if outcome.runs_again or outcome.kind == "blocked":
            return outcome
        return _tell_the_host(execution, outcome)

    def after_store(self, execution: Execution, outcome: Outcome) -> None:
        if execution.started and (store := _store_of_starts(execution)):
            with best_effort("noted as ended"):
                starts.note_end(store, execution.delivered)

    def in_worker(self, role: Role) -> AbstractContextManager[object]:
        with ExitStack() as entered:
            if role.adapter:
                registry.load_for_workers()
                for tasks in registry.bridges():
                    entered.enter_context(tasks.bridge.around_worker())
            return entered.pop_all()

    @contextmanager
    def in_job_process(self) -> Iterator[None]:
        registry.load_for_workers()
        with ExitStack() as entered:
            for tasks in registry.bridges():
                entered.enter_context(tasks.bridge.around_tasks())
            yield


class _Revoked(Exception):
    pass


def _needs_a_store(execution: Execution) -> bool:
    """Whether the task must never start twice, on a backend that counts no runs that were cut off."""
    if execution.redelivered is None or execution.adapter.in_process:  # those count them
        return False
    return isinstance(execution.job, BridgedTask) and execution.job.at_most_once


def _store_of_starts(execution: Execution) -> Store | None:
    return store_for(execution.adapter) if _needs_a_store(execution) else None


def _cut_off(envelope: Envelope) -> Outcome:
    reason = (
        "its run was cut off, and a task that is not acknowledged late never starts twice; retry it if that is safe"
    )
    return Outcome.of("parked", envelope, JobCrashed(reason))


def _tell_the_host(execution: Execution, outcome: Outcome) -> Outcome:
    """See to it that the host knows of a task's end, and note whether a parked one can be retried."""
    envelope = outcome.envelope
    tasks = registry.bridge_named(envelope.bridge)
    if not tasks or envelope.sealed:  # this process cannot read the message
        return outcome
    telling = RunningTask(envelope, execution.adapter)
    try:
        content = content_of(envelope.arguments)
        if outcome.kind == "parked":
            outcome = structs.replace(outcome, envelope=envelope.replace(no_retry=tasks.bridge.why_no_retry(content)))
        if not outcome.host_knows:
            # It may send an errback, or the callback of a chord that this end completes.
            telling.watch(partial(tasks.bridge.tell, content, _stop(execution, outcome), outcome.error))
    except Exception as error:  # such as a result backend that is down
        log.warning("The host of %s[%s] has not heard of its end. %s", envelope.job, envelope.id, Failure.of(error))
        if outcome.kind != "parked" and not execution.started and not execution.adapter.in_caller:
            return Outcome("postponed", later(envelope, timings.store_retry))  # it will end in the same way then
        return outcome
    finally:
        telling.send_the_rest()
    if telling.next_run and outcome.kind == "parked":  # one of the host's handlers has sent it again
        return Outcome("retried", telling.next_run, outcome.error, host_knows=True)
    return structs.replace(outcome, host_knows=True)


def _stop(execution: Execution, outcome: Outcome) -> Stop:
    if outcome.kind == "cancelled" and execution.started:
        return Stop.TERMINATED
    if outcome.error is None:
        return Stop.REVOKED
    return _STOPS.get(outcome.error.type, Stop.REFUSED)
