"""Sending many jobs, in batches."""

from collections.abc import Iterable, Iterator

from unijob._enqueue import transactions
from unijob._enqueue.enqueue import admit, send
from unijob._enqueue.prepared import Prepared
from unijob._enqueue.routing import Routed, by_backend
from unijob._serialization.envelope import Envelope
from unijob.errors import InvalidArguments, UnijobError

_BATCH_BYTES = 2 * 1024 * 1024


def enqueue_all(jobs: Iterable[Prepared]) -> int:
    """Send any mix of prepared jobs, in order and in batches, and return how many there were.

        unijob.enqueue_all(send_receipt.prepare(order_id) for order_id in order_ids)

    An error on the way says which jobs were sent: see `UnijobError.sent` and `UnijobError.uncertain`.
    """
    if isinstance(jobs, Prepared):
        raise InvalidArguments("enqueue_all takes a list or a generator of prepared jobs, and was given a single one.")
    done = 0
    in_flight: list[Routed] = []
    try:
        for in_flight, deferred, taken in _collect(jobs):
            for adapter, envelopes in by_backend(in_flight).items():
                send(adapter, envelopes)
            if deferred:
                transactions.defer(*deferred)
            done += taken
            in_flight.clear()
    except BaseException as error:
        _report(error, done, [job.envelope for job in in_flight])
        raise
    return done


_Deferred = tuple[Routed, list[transactions.Transaction]]


def _collect(jobs: Iterable[Prepared]) -> Iterator[tuple[list[Routed], _Deferred | None, int]]:
    """The jobs to send now, one that waits for a commit, and how many prepared jobs they came from."""
    now: list[Routed] = []
    size = taken = 0
    for prepared in jobs:
        if not isinstance(prepared, Prepared):
            raise InvalidArguments(
                f"enqueue_all takes the results of job.prepare(...), and was given a {type(prepared).__name__}."
            )
        job, deferred = admit(prepared), None
        if job and prepared.after_commit and (open_now := transactions.open_transactions()):
            deferred = job, open_now  # it is handed over at once, since the generator may end its transaction
        elif job:
            now.append(job)
        size, taken = size + len(prepared.arguments), taken + 1
        if deferred or size >= _BATCH_BYTES or (job and taken >= job.adapter.batch_size):
            yield now, deferred, taken
            now, size, taken = [], 0, 0
    if taken:
        yield now, None, taken


def _report(error: BaseException, sent: int, uncertain: list[Envelope]) -> None:
    """Some of the batch that failed may be confirmed. They stay in `uncertain`, so that `sent` is a position."""
    maybe = f", the next {len(uncertain):,} may have been" if uncertain else ""
    progress = f"enqueue_all: the first {sent:,} jobs were sent{maybe}, and the rest were not."
    if isinstance(error, UnijobError):
        error.sent, error.uncertain = sent, tuple(uncertain)
        error.args = (f"{error} {progress}",)
    else:
        error.add_note(progress)


def batches(envelopes: Iterable[Envelope], most: int) -> Iterator[list[Envelope]]:
    """In lists of at most so many, and of a few megabytes."""
    batch, size = [], 0
    for envelope in envelopes:
        batch.append(envelope)
        size += len(envelope.sealed or envelope.arguments)
        if len(batch) >= most or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
