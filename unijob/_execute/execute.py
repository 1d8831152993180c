"""The way of a job from a delivered message to its answer: decode, middleware, run, store the outcome."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._enqueue.routing import send_again
from unijob._execute import rules
from unijob._execute.answer import REPORTED, Answer
from unijob._execute.perform import report_failure
from unijob._hooks import monitors
from unijob._hooks.events import emit, printable, title
from unijob._job.options import Options
from unijob._job.outcome import Outcome
from unijob._job.run import never
from unijob._middleware import Execution, Middleware, handler_for, middleware_around_run
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob._timings import timings
from unijob.errors import BrokerError, MissingKey, UnreadableMessage

log = logging.getLogger("unijob")

Runner = Callable[[Declaration, Envelope, Adapter], Outcome]
"""Runs a job, in this thread or in a job process."""

Hold = Callable[[], bool]
"""Whether to go on waiting for a broker that is down, however long that takes."""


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
        return Answer(unsettled=_persist(partial(adapter.resend, [envelope]), hold))
    if handler := handler_for(envelope):
        return Answer(unsettled=_persist(partial(handler, envelope, adapter), hold))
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
    began, job = time.monotonic(), registry.find(envelope.job)
    try:
        envelope = settings().keys.open(envelope)
        outcome = rules.before_run(job, envelope, adapter)
    except MissingKey as error:
        outcome = Outcome.of("parked", envelope, error.with_traceback(None))

    follow_ups: list[Envelope] = []
    job = job or Declaration(envelope.job, never, Options(), "")  # it does not run, but its flow has to hear of it
    execution = Execution(job, envelope, envelope, adapter, follow_ups, redelivered=redelivered)
    inside_out = middleware_around_run(job.options, envelope)[::-1]
    proceed: Callable[[], Outcome] = partial(_start, runner, execution, inside_out)
    for middleware in inside_out:
        proceed = partial(middleware.around_run, execution, proceed)
    outcome = outcome or (proceed() if starts else runner(job, envelope, adapter))
    for middleware in inside_out:
        outcome = middleware.amend(execution, outcome)
    for middleware in inside_out:
        middleware.after_run(execution, outcome)
    duration = time.monotonic() - began

    if not (adapter.in_caller or outcome.unsettled) and (reason := _store(outcome, follow_ups, adapter, hold)):
        outcome = Outcome.given_back(envelope, reason)
    if not outcome.unsettled:
        for middleware in inside_out:
            middleware.after_store(execution, outcome)
    emit(outcome.kind, outcome.envelope, outcome.error, duration)
    report_failure(outcome, adapter)
    return outcome


def _start(runner: Runner, execution: Execution, around: Sequence[Middleware]) -> Outcome:
    for middleware in around:
        middleware.before_start(execution)
    execution.started = True
    emit("started", execution.envelope)
    return runner(execution.job, execution.envelope, execution.adapter)


def _store(outcome: Outcome, follow_ups: list[Envelope], adapter: Adapter, hold: Hold) -> str | None:
    """Send the follow-ups, and then the job's next run or its parked record. Returns why that failed."""
    for message in follow_ups:
        if reason := _persist(partial(send_again, adapter, message), hold):
            return reason
    if outcome.runs_again:
        return _persist(partial(send_again, adapter, outcome.envelope), hold)
    if outcome.kind == "parked" and outcome.error:
        return _persist(partial(adapter.park, settings().keys.park(outcome.envelope, outcome.error)), hold)
    return None


def _persist(write: Callable[[], None], hold: Hold) -> str | None:
    """Outlast an outage, since giving the message back would run the job a second time. Returns why it gave up."""
    give_up = time.monotonic() + timings.settle
    while True:
        try:
            write()
            return None
        except BrokerError as error:
            if time.monotonic() > give_up and not hold():
                return f"The job goes back to its queue, since its outcome was not stored. {error}"
            log.warning("Storing a job's outcome failed, and is tried again. %s", error)
            time.sleep(timings.reconnect)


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
    return Answer(failure=failure, unsettled=_persist(partial(adapter.park, parked), hold))
