"""Handing envelopes to the adapter: one, one from a coroutine, or many."""

import time
from collections.abc import Iterable, Iterator

from unijob._config.settings import settings
from unijob._send.prepared import Prepared
from unijob._wire.envelope import Envelope
from unijob.errors import BrokerError, EnqueueError, InvalidArguments, UnijobError

_BATCH_BYTES = 2 * 1024 * 1024

_last_outage = (0.0, "")


def enqueue(prepared: Prepared) -> Envelope:
    envelope = prepared.envelope()
    _send([envelope])
    return envelope


async def aenqueue(prepared: Prepared) -> Envelope:
    import asyncio

    called = time.monotonic()

    def in_thread() -> Envelope:
        # Calls that queued for a thread behind a frozen broker would each wait out a timeout of their own.
        when, reason = _last_outage
        if when > called:
            raise EnqueueError(f"{prepared.job.name} was not sent. {reason}")
        return enqueue(prepared)

    return await asyncio.to_thread(in_thread)


def enqueue_all(jobs: Iterable[Prepared]) -> int:
    """Send any mix of prepared jobs, in order and in batches, and return how many there were.

        unijob.enqueue_all(send_receipt.prepare(order_id) for order_id in order_ids)

    An error on the way says which jobs were sent: see `UnijobError.sent` and `UnijobError.uncertain`.
    """
    if isinstance(jobs, Prepared):
        raise InvalidArguments("enqueue_all takes a list or a generator of prepared jobs, and was given a single one.")
    sent = 0
    in_flight: list[Envelope] = []
    try:
        for in_flight in _batches(jobs, settings().adapter.batch_size):
            _send(in_flight)
            sent += len(in_flight)
            in_flight.clear()
    except BaseException as error:
        _report(error, sent, in_flight)
        raise
    return sent


def _batches(jobs: Iterable[Prepared], most: int) -> Iterator[list[Envelope]]:
    batch: list[Envelope] = []
    size = 0
    for prepared in jobs:
        if not isinstance(prepared, Prepared):
            raise InvalidArguments(
                f"enqueue_all takes the results of job.prepare(...), and was given a {type(prepared).__name__}."
            )
        batch.append(prepared.envelope())
        size += len(prepared.arguments)
        if len(batch) >= most or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _send(envelopes: list[Envelope]) -> None:
    global _last_outage
    try:
        settings().adapter.send(envelopes)
    except BrokerError as error:
        _last_outage = time.monotonic(), str(error)
        failure = EnqueueError(f"{envelopes[0].job} was not confirmed. {error}")
        failure.uncertain = tuple(envelopes)
        raise failure from error.__cause__


def _report(error: BaseException, sent: int, uncertain: list[Envelope]) -> None:
    maybe = f", the next {len(uncertain):,} may have been" if uncertain else ""
    progress = f"enqueue_all: the first {sent:,} jobs were sent{maybe}, and the rest were not."
    if isinstance(error, UnijobError):
        error.sent, error.uncertain = sent, tuple(uncertain)
        error.args = (f"{error} {progress}",)
    else:
        error.add_note(progress)
