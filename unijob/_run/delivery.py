"""From a delivered message to its settled outcome: done, sent again or parked."""

import logging
import time
from collections.abc import Callable
from functools import partial

from unijob import _clock
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._run import ping, rules
from unijob._run.current import Stopping, never
from unijob._run.outcome import Outcome
from unijob._run.perform import run
from unijob._seam.base import Adapter
from unijob._wire.envelope import Envelope
from unijob._wire.parked import Failure, Parked
from unijob.errors import BrokerError, UnijobError, UnreadableMessage

log = logging.getLogger("unijob")

Runner = Callable[[Declaration, Envelope, Adapter], Outcome]

_SETTLE_PATIENCE = 30.0


class JobFailed(UnijobError):
    """The run failed, and its retry or its record is safe. Let the backend see this, then acknowledge the message."""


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
) -> None:
    """Run one message in this thread, and see to whatever follows from it.

    Acknowledge the message if this returns or raises `JobFailed`. After any other error, give it back. `crashes`
    is how often a run of this message began and never ended, where the backend counts that. `hold` is for a backend
    that cannot take a message back: this then waits for the broker, however long that takes. `stopping` tells
    whether the worker has been asked to stop.
    """
    deliver_to(partial(run, stopping=stopping), adapter, payload, queue, crashes=crashes, hold=hold)


def report_death(adapter: Adapter, payload: str | bytes, queue: str, *, timed_out: bool) -> None:
    """Settle a message whose process died, or was killed for its timeout. Answer the backend as for `deliver`."""

    def judge(job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
        return rules.after_kill(job, envelope, adapter) if timed_out else rules.after_crash(envelope, "died")

    deliver_to(judge, adapter, payload, queue)


def deliver_to(
    runner: Runner, adapter: Adapter, payload: str | bytes, queue: str, *, crashes: int = 0, hold: bool = False
) -> None:
    try:
        envelope = Envelope.loads(payload)
    except UnreadableMessage as error:
        message = payload if isinstance(payload, bytes) else payload.encode(errors="surrogatepass")
        raise JobFailed(park_unreadable(adapter, message, queue, str(error), hold=hold)) from None
    if crashes:
        envelope = envelope.replace(crashes=envelope.crashes + crashes)
    outcome = _decide(runner, adapter, envelope)
    if outcome.kind == "again":
        _persist(lambda: adapter.send([outcome.envelope]), hold)
    elif outcome.kind == "parked" and outcome.error:
        parked = Parked.of(outcome.envelope, outcome.error)
        _persist(lambda: adapter.park(parked), hold)
    if envelope.job != ping.NAME:
        _report(envelope, outcome)


def _decide(runner: Runner, adapter: Adapter, envelope: Envelope) -> Outcome:
    if envelope.run_at and envelope.run_at > _clock.now():  # clocks differ, or the broker cannot wait that long
        return Outcome("again", envelope)
    if envelope.job == ping.NAME:
        return ping.answer(envelope)
    job = registry.find(envelope.job)
    if job is None:
        return rules.when_unknown(envelope, adapter)
    return rules.too_many_crashes(envelope) or runner(job, envelope, adapter)


def park_unreadable(adapter: Adapter, message: bytes, queue: str, reason: str, *, hold: bool = False) -> str:
    """Keep a message that holds no envelope, and return a line about it for the log."""
    parked = Parked.unreadable(message, queue, reason)
    _persist(lambda: adapter.park(parked), hold)
    return f"An unreadable message on the queue {queue} was parked as {parked.id}: {printable(parked.error.message)}"


def _persist(write: Callable[[], None], hold: bool) -> None:
    """Outlast a short outage, since giving the message back would run the job a second time."""
    give_up = time.monotonic() + _SETTLE_PATIENCE
    while True:
        try:
            return write()
        except BrokerError as error:
            if time.monotonic() > give_up and not hold:
                raise NotSettled(f"The job goes back to its queue, since its outcome was not stored. {error}") from None
            log.warning("Storing a job's outcome failed, and is tried again. %s", error)
            time.sleep(1)


def _report(delivered: Envelope, outcome: Outcome) -> None:
    title = f"{delivered.job}[{delivered.id}]"
    if outcome.error is None:
        log.debug("%s %s", title, outcome)
        return
    raise _failed(f"{title} failed on attempt {delivered.attempt} ({outcome})", outcome.error)


def _failed(title: str, error: Failure) -> JobFailed:
    failed = JobFailed(f"{title}: {printable(str(error))}")
    if error.traceback:
        # Indented, so that no text in an error can pass for a log line of its own.
        failed.add_note("\n".join(f"  | {printable(line)}" for line in error.traceback.splitlines()))
    return failed


def printable(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would obey."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
