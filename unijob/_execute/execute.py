"""From a delivered message to its settled outcome: done, sent again or parked."""

import logging
import time
from collections.abc import Callable

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config import middleware, registry
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._enqueue.routing import send_again
from unijob._execute import rules
from unijob._execute.current import Stopping, never
from unijob._execute.deadline import Watchdog
from unijob._execute.outcome import Outcome
from unijob._execute.perform import report_failure, run
from unijob._features import control_messages
from unijob._hooks.events import emit, printable, title
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure, Parked
from unijob._timings import timings
from unijob.errors import BrokerError, MissingKey, UnijobError, UnreadableMessage

log = logging.getLogger("unijob")

Runner = Callable[[Declaration, Envelope, Adapter], Outcome]

Hold = Callable[[], bool]
"""Whether to go on waiting for a broker that is down, however long that takes."""


class JobFailed(UnijobError):
    """The run failed, and its retry or its record is safe. Let the backend see this, then acknowledge the message."""

    def in_full(self) -> str:
        """With the job's own traceback."""
        return "\n".join([str(self), *getattr(self, "__notes__", [])])


class NotSettled(UnijobError):
    """The message is still the only copy of the job. Give it back to the broker."""


def deliver(
    adapter: Adapter,
    payload: str | bytes,
    queue: str,
    *,
    crashes: int = 0,
    hold: bool = False,
    stopping: Stopping = never,
    watchdog: Watchdog | None = None,
) -> object:
    """Run one message in this thread, see to whatever follows from it, and return what the job returned.

    Acknowledge the message if this returns or raises `JobFailed`. After any other error, give it back. `crashes`
    is how often a run of this message began and never ended, where the backend counts that. `hold` is for a backend
    that cannot take a message back: this then waits for the broker, however long that takes. `stopping` tells
    whether the worker has been asked to stop; until then, this waits for the broker too. `watchdog(seconds)` is a
    context manager that kills the process when its block lasts longer.
    """

    def run_unless_stopping(job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
        # Some workers take one more message on their way out.
        return Outcome("interrupted", envelope) if stopping() else run(job, envelope, adapter, stopping, watchdog)

    def holds() -> bool:
        return hold or (stopping is not never and not stopping())

    return deliver_to(announced(run_unless_stopping), adapter, payload, queue, crashes=crashes, hold=holds)


def report_death(adapter: Adapter, payload: str | bytes, queue: str, *, timed_out: bool) -> None:
    """Settle a message whose process died, or was killed for its timeout. Answer the backend as for `deliver`."""

    def judge(job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
        return rules.after_kill(job, envelope, adapter) if timed_out else rules.after_crash(envelope, "died")

    deliver_to(judge, adapter, payload, queue)


def deliver_to(
    runner: Runner, adapter: Adapter, payload: str | bytes, queue: str, *, crashes: int = 0, hold: Hold = never
) -> object:
    log.disabled = False  # dictConfig disables every logger that exists and that it does not name
    try:
        envelope = Envelope.loads(payload)
    except UnreadableMessage as error:
        message = payload if isinstance(payload, bytes) else payload.encode(errors="surrogatepass")
        raise JobFailed(park_unreadable(adapter, message, queue, str(error), hold=hold)) from None
    if crashes:
        envelope = envelope.replace(crashes=envelope.crashes + crashes)
    if envelope.run_at and envelope.run_at > _clock.now():  # clocks differ, or the broker cannot wait that long
        _persist(lambda: adapter.resend([envelope]), hold)
        return None
    if chore := control_messages.handlers.get(envelope.job):
        _persist(lambda: chore(envelope, adapter), hold)
        return None
    outcome = settle(runner, adapter, envelope, hold=hold)
    if outcome.error:
        raise _failed(f"{title(outcome.envelope)} failed on attempt {envelope.attempt} ({outcome})", outcome.error)
    return outcome.value


def announced(runner: Runner) -> Runner:
    """For a runner that starts the job, as against one that only reports how it ended."""

    def start(job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
        emit("started", envelope)
        try:
            return runner(job, envelope, adapter)
        except NotSettled:
            emit("interrupted", envelope)
            raise

    def start_when_allowed(job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
        if job.options.uses_store:
            return middleware.keeper.running(job, envelope, adapter, lambda: start(job, envelope, adapter))
        return start(job, envelope, adapter)

    return start_when_allowed


def settle(runner: Runner, adapter: Adapter, envelope: Envelope, *, hold: Hold = never) -> Outcome:
    """Run a job that is due, store what follows from that, and tell hooks and listeners."""
    began, job = time.monotonic(), registry.find(envelope.job)
    outcome = _decide(runner, job, envelope, adapter)
    duration = time.monotonic() - began
    if job and job.options.uses_store:
        middleware.keeper.ended(job, outcome, adapter)
    if not adapter.in_caller:
        _store(outcome, adapter, hold)
    emit(outcome.kind, outcome.envelope, outcome.error, duration)
    report_failure(outcome, adapter)
    return outcome


def _decide(runner: Runner, job: Declaration | None, envelope: Envelope, adapter: Adapter) -> Outcome:
    try:
        envelope = settings().keys.open(envelope)
    except MissingKey as error:
        return Outcome.of("parked", envelope, error.with_traceback(None))
    if job is None:
        return rules.when_unknown(envelope, adapter)
    if job.ambiguous and not (adapter.in_process or adapter.shares_callers_state):
        return Outcome.of("parked", envelope, registry.ambiguity(job))
    return rules.too_many_crashes(envelope) or runner(job, envelope, adapter)


def _store(outcome: Outcome, adapter: Adapter, hold: Hold) -> None:
    if outcome.runs_again:
        _persist(lambda: send_again(adapter, outcome.envelope), hold)
    elif outcome.kind == "parked" and outcome.error:
        parked = settings().keys.park(outcome.envelope, outcome.error)
        _persist(lambda: adapter.park(parked), hold)


def park_unreadable(adapter: Adapter, message: bytes, queue: str, reason: str, *, hold: Hold = never) -> str:
    """Keep a message that holds no envelope, and return a line about it for the log."""
    parked = Parked.unreadable(message, queue, reason)
    _persist(lambda: adapter.park(parked), hold)
    return f"An unreadable message on the queue {queue} was parked as {parked.id}: {printable(parked.error.message)}"


def _persist(write: Callable[[], None], hold: Hold) -> None:
    """Outlast an outage, since giving the message back would run the job a second time."""
    give_up = time.monotonic() + timings.settle
    while True:
        try:
            return write()
        except BrokerError as error:
            if time.monotonic() > give_up and not hold():
                raise NotSettled(f"The job goes back to its queue, since its outcome was not stored. {error}") from None
            log.warning("Storing a job's outcome failed, and is tried again. %s", error)
            time.sleep(timings.reconnect)


def _failed(heading: str, error: Failure) -> JobFailed:
    failed = JobFailed(f"{heading}: {printable(str(error))}")
    if error.traceback:
        # Indented, so that no text in an error can pass for a log line of its own.
        failed.add_note("\n".join(f"  | {printable(line)}" for line in error.traceback.splitlines()))
    if settings().keys:  # backends pass an error's text on to their brokers
        log.error("%s", failed.in_full())
        return JobFailed(f"{heading.partition(' ')[0]} failed: {error.type}")
    return failed
