"""Writing to the broker what follows from a delivery, before its message is acknowledged."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config.settings import settings
from unijob._enqueue.routing import send_again
from unijob._execute.answer import NotSettled
from unijob._job.outcome import Outcome
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob._timings import timings
from unijob.errors import BrokerError, SendRefused

log = logging.getLogger("unijob")

Hold = Callable[[], bool]
"""Whether to go on waiting for a broker that is down, however long that takes."""


def store_outcome(outcome: Outcome, follow_ups: list[Envelope], adapter: Adapter, hold: Hold) -> None:
    """Send the follow-ups, and then the job's next run or its parked record.

    Raises `NotSettled` when it gives up, and `SendRefused` if the broker will never take the job's next run.
    """
    while follow_ups:
        message = follow_ups.pop(0)
        try:
            persist(partial(_send_on, adapter, message), hold)
        except SendRefused as refused:
            park_refused(adapter, message, refused, hold)
    if outcome.runs_again:
        persist(partial(_send_on, adapter, outcome.envelope, front=outcome.front), hold)
    elif outcome.kind == "parked" and outcome.error:
        _park(adapter, outcome.envelope, outcome.error, hold)


def park_refused(adapter: Adapter, envelope: Envelope, refused: SendRefused, hold: Hold) -> None:
    log.error("%s[%s] is parked. %s", envelope.job, envelope.id, refused)
    _park(adapter, envelope, Failure.of(refused), hold)


def persist(write: Callable[[], None], hold: Hold) -> None:
    """Outlast an outage, since giving the message back would run the job a second time."""
    give_up = time.monotonic() + timings.settle
    while True:
        try:
            write()
            return
        except BrokerError as error:
            if isinstance(error, SendRefused) and error.for_good:
                raise
            if time.monotonic() > give_up and not hold():
                raise NotSettled(f"The job goes back to its queue, since its outcome was not stored. {error}") from None
            log.warning("Storing a job's outcome failed, and is tried again. %s", error)
            time.sleep(timings.reconnect)


def _send_on(adapter: Adapter, envelope: Envelope, *, front: bool = False) -> None:
    """A job that a full queue refuses waits as a delayed one, since this worker may be the one to empty that queue."""
    try:
        send_again(adapter, envelope, front=front)
    except SendRefused as refused:
        is_delayed = envelope.run_at and envelope.run_at > _clock.now()
        if refused.for_good or is_delayed or not adapter.capabilities(envelope.queue).delay:
            raise
        send_again(adapter, envelope.replace(run_at=_clock.now() + timedelta(seconds=timings.store_retry)))


def _park(adapter: Adapter, envelope: Envelope, error: Failure, hold: Hold) -> None:
    try:
        persist(partial(adapter.park, settings().keys.park(envelope, error)), hold)
    except SendRefused as refused:
        raise NotSettled(f"The job goes back to its queue, since the failed set refuses it. {refused}") from None
