"""Sending many jobs, in batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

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
        for portion in _portions(jobs):
            in_flight = portion.to_send
            for adapter, envelopes in by_backend(portion.to_send).items():
                send(adapter, envelopes)
            if portion.to_defer:
                transactions.defer(portion.to_defer, portion.open_transactions)
            done += portion.taken
            in_flight = []
    except BaseException as error:
        _report(error, done, [job.envelope for job in in_flight])
        raise
    return done


@dataclass
class _Portion:
    """The jobs that are handed over together, before any more are taken from the caller."""

    to_send: list[Routed] = field(default_factory=list)
    to_defer: Routed | None = None
    """A job that waits for a commit. It ends its portion, since the caller's generator may end its transaction."""
    open_transactions: list[transactions.Transaction] = field(default_factory=list)
    taken: int = 0
    """How many prepared jobs it came from, with those that a hook has dropped."""
    size: int = 0


def _portions(jobs: Iterable[Prepared]) -> Iterator[_Portion]:
    portion = _Portion()
    for prepared in jobs:
        if not isinstance(prepared, Prepared):
            raise InvalidArguments(
                f"enqueue_all takes the results of job.prepare(...), and was given a {type(prepared).__name__}."
            )
        job = admit(prepared)
        portion.taken += 1
        if job is None:
            continue
        portion.size += len(prepared.arguments)
        if prepared.after_commit:
            portion.open_transactions = transactions.open_transactions()
        if portion.open_transactions:
            portion.to_defer = job
        else:
            portion.to_send.append(job)
        if portion.to_defer or portion.size >= _BATCH_BYTES or portion.taken >= job.adapter.batch_size:
            yield portion
            portion = _Portion()
    if portion.taken:
        yield portion


def _report(error: BaseException, sent: int, uncertain: list[Envelope]) -> None:
    """Say on the error how far `enqueue_all` got.

    Some of the batch that failed may be confirmed. They stay in `uncertain`, so that `sent` is a position in the input.
    """
    maybe = f", the next {len(uncertain):,} may have been" if uncertain else ""
    progress = f"enqueue_all: the first {sent:,} jobs were sent{maybe}, and the rest were not."
    if isinstance(error, UnijobError):
        error.sent = sent
        error.uncertain = tuple(uncertain)
        error.args = (f"{error} {progress}",)
    else:
        error.add_note(progress)


def batches(envelopes: Iterable[Envelope], most: int) -> Iterator[list[Envelope]]:
    """Split envelopes into lists of at most so many, and of a few megabytes each."""
    batch: list[Envelope] = []
    size = 0
    for envelope in envelopes:
        batch.append(envelope)
        size += len(envelope.sealed or envelope.arguments)
        if len(batch) >= most or size >= _BATCH_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
