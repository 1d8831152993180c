"""From a delivered message to its settled outcome: done, sent again or parked."""

import logging
import time
from collections.abc import Callable

from unijob import _clock
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._run import rules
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


def deliver(adapter: Adapter, payload: str | bytes, queue: str, runner: Runner = run) -> None:
    """Run one message, and see to whatever follows from it.

    Acknowledge the message if this returns or raises `JobFailed`. After any other error, give it back.
    """
    try:
        envelope = Envelope.loads(payload)
    except UnreadableMessage as error:
        message = payload if isinstance(payload, bytes) else payload.encode(errors="surrogatepass")
        raise JobFailed(park_unreadable(adapter, message, queue, str(error))) from None
    if envelope.run_at and envelope.run_at > _clock.now():  # clocks differ, or the broker cannot wait that long
        outcome = Outcome("again", envelope)
    elif job := registry.find(envelope.job):
        outcome = runner(job, envelope, adapter)
    else:
        outcome = rules.when_unknown(envelope, adapter)

    if outcome.kind == "again":
        _persist(lambda: adapter.send([outcome.envelope]))
    elif outcome.kind == "parked" and outcome.error:
        parked = Parked.of(outcome.envelope, outcome.error)
        _persist(lambda: adapter.park(parked))
    _report(envelope, outcome)


def park_unreadable(adapter: Adapter, message: bytes, queue: str, reason: str) -> str:
    """Keep a message that holds no envelope, and return a line about it for the log."""
    parked = Parked.unreadable(message, queue, reason)
    _persist(lambda: adapter.park(parked))
    return f"An unreadable message on the queue {queue} was parked as {parked.id}: {printable(parked.error.message)}"


def _persist(write: Callable[[], None]) -> None:
    """Outlast a short outage, since giving the message back would run the job a second time."""
    give_up = time.monotonic() + _SETTLE_PATIENCE
    while True:
        try:
            return write()
        except BrokerError as error:
            if time.monotonic() > give_up:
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
