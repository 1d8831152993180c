"""The way of a job from a delivered message to its answer: decode, middleware, run, store the outcome."""

import logging
import time
from collections.abc import Callable
from functools import partial

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._execute import rules
from unijob._execute.answer import REPORTED, Answer, NotSettled
from unijob._execute.perform import report_failure
from unijob._execute.storing import Hold, persist, store_outcome
from unijob._hooks import monitors
from unijob._hooks.events import emit, printable, title
from unijob._job.options import Options
from unijob._job.outcome import Outcome
from unijob._job.run import never
from unijob._middleware import Execution, Stack, check_again, handler_for, stack_for
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import MissingKey, SendRefused, UnreadableMessage

log = logging.getLogger("unijob")

Runner = Callable[[Declaration, Envelope, Adapter], Outcome]
"""Runs a job, in this thread or in a job process."""


def execute(
    adapter: Adapter,
    payload: str | bytes,
    queue: str,
    runner: Runner,
    *,
    crashes: int = 0,
    redelivered: bool | None = None,
    hold: Hold = never,
    starts: bool = True,
) -> Answer:
    """`starts` is False for a runner that only tells how a run has ended."""
    log.disabled = False  # dictConfig disables every logger that exists and that it does not name
    try:
        envelope = Envelope.loads(payload)
    except UnreadableMessage as error:
        message = payload if isinstance(payload, bytes) else payload.encode(errors="surrogatepass")
        return park_unreadable(adapter, message, queue, str(error), hold)
    if crashes:
        envelope = envelope.replace(crashes=envelope.crashes + crashes)
    if envelope.run_at and envelope.run_at > _clock.now():  # clocks differ, or the broker cannot wait that long
        return Answer(unsettled=_why_not_written(partial(adapter.resend, [envelope]), hold))
    if handler := handler_for(envelope):
        return Answer(unsettled=_why_not_written(partial(handler, envelope, adapter), hold))
    outcome = settle(adapter, envelope, runner, redelivered=redelivered, hold=hold, starts=starts)
    return _answer(outcome, envelope.attempt)


def settle(
    adapter: Adapter,
    envelope: Envelope,
    runner: Runner,
    *,
    redelivered: bool | None = None,
    hold: Hold = never,
    starts: bool = True,
) -> Outcome:
    """Run a job that is due, store what follows from that, and tell hooks and listeners."""
    began, job = time.monotonic(), registry.job_of(envelope)
    current = settings()
    try:
        envelope = current.keys.open(envelope)
        outcome = rules.before_run(job, envelope, adapter)
    except MissingKey as error:
        outcome = Outcome.of("parked", envelope, error.with_traceback(None))

    job = job or Declaration(envelope.job, never, Options(), "")  # it does not run, but its flow has to hear of it
    execution = Execution(job, envelope, envelope, adapter, current.store_if_any(), redelivered=redelivered)
    stack = stack_for(execution)
    if outcome is None and starts:
        proceed: Callable[[], Outcome] = partial(_start, runner, execution, stack)
        if job.options.features:  # those wait for the store, or for their turn
            proceed = partial(check_again, execution, proceed)
        for middleware in stack.around_run:
            proceed = partial(middleware.around_run, execution, proceed)
        outcome = proceed()
    elif outcome is None:
        outcome = runner(job, envelope, adapter)
    duration = time.monotonic() - began

    outcome = _conclude(execution, outcome, stack, hold)
    emit(outcome.kind, outcome.envelope, outcome.error, duration)
    report_failure(outcome, adapter)
    return outcome


def _start(runner: Runner, execution: Execution, stack: Stack) -> Outcome:
    for middleware in stack.before_start:
        middleware.before_start(execution)
    execution.started = True
    emit("started", execution.envelope)
    return runner(execution.job, execution.envelope, execution.adapter)


def _conclude(execution: Execution, outcome: Outcome, stack: Stack, hold: Hold) -> Outcome:
    """Let the middleware amend the outcome and hear of it, and store it. Returns the one that stands."""
    for middleware in stack.amend:
        outcome = middleware.amend(execution, outcome)
    for middleware in stack.after_run:
        middleware.after_run(execution, outcome)
    if outcome.unsettled:
        return outcome
    if not execution.adapter.in_caller:
        try:
            store_outcome(outcome, execution.follow_ups, execution.adapter, hold)
        except NotSettled as error:
            return Outcome.given_back(execution.delivered, str(error))
        except SendRefused as refused:  # the job cannot run again, which its result and its flow have to hear
            return _conclude(execution, Outcome.of("parked", outcome.envelope, refused), stack, hold)
    for middleware in stack.after_store:
        middleware.after_store(execution, outcome)
    return outcome


def _why_not_written(write: Callable[[], None], hold: Hold) -> str | None:
    try:
        persist(write, hold)
    except (NotSettled, SendRefused) as error:
        return str(error)
    return None


def _answer(outcome: Outcome, attempt: int) -> Answer:
    envelope, error = outcome.envelope, outcome.error
    if not error:
        return Answer(outcome.value, unsettled=outcome.unsettled)
    failure = f"{title(envelope)} failed on attempt {attempt} ({outcome}): {printable(str(error))}"
    # Indented, so that no text in an error can pass for a log line of its own.
    traceback = "\n".join(f"  | {printable(line)}" for line in error.traceback.splitlines())
    parked = outcome.kind == "parked"
    monitors.drop_repeats()
    if settings().keys:  # backends pass an error's text on to their brokers
        log.log(logging.ERROR if parked else logging.WARNING, "%s\n%s", failure, traceback, extra={REPORTED: True})
        failure, traceback = f"{envelope.job}[{envelope.id}] failed: {error.type}", ""
    return Answer(failure=failure, traceback=traceback, error_class=error.path or error.type, parked=parked)


def park_unreadable(adapter: Adapter, message: bytes, queue: str, reason: str, hold: Hold = never) -> Answer:
    """Keep a message that holds no envelope."""
    parked = Parked.unreadable(message, queue, reason)
    failure = f"An unreadable message on the queue {queue} was parked as {parked.id}: {printable(parked.error.message)}"
    return Answer(failure=failure, unsettled=_why_not_written(partial(adapter.park, parked), hold))
