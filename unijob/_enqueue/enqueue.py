"""Enqueuing: one job, one from a coroutine, or many."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from unijob._enqueue import transactions
from unijob._enqueue.prepared import Prepared
from unijob._enqueue.routing import Routed, by_backend
from unijob._enqueue.sending import outage_since, send
from unijob._hooks.events import emit
from unijob._hooks.hooks import hooks_for
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob.errors import (
    EnqueueError,
    InvalidArguments,
    InvalidOption,
    MissingContext,
    Skip,
    UnijobError,
    UnreadableMessage,
)

T = TypeVar("T")

BATCH_BYTES = 2 * 1024 * 1024

callers_loop: ContextVar[Any] = ContextVar("unijob.callers_loop", default=None)
"""The event loop that awaits this thread. An inline async job runs on it, where the caller's connections work."""


def enqueue(prepared: Prepared) -> Envelope | None:
    job = _admit(prepared)
    return job and (job[1] if _deferred(job, _transactions(prepared)) else _send_one(job))


async def aenqueue(prepared: Prepared) -> Envelope | None:
    called = time.monotonic()

    def admit_and_send() -> Envelope | None:
        # Calls that queued for a thread behind a frozen broker would each wait out a timeout of their own.
        job = _admit(prepared)
        if job and (reason := outage_since(job[0], called)):
            failure = EnqueueError(f"{prepared.job.name} was not sent. {reason}")
            emit("enqueue_failed", job[1], Failure.of(failure))
            raise failure
        return job and _send_one(job)

    for find in transactions.thread_finders if prepared.after_commit else ():
        if on_its_thread := await find():
            return await on_its_thread(lambda: enqueue(prepared))
    if not _transactions(prepared):  # asked here, since they belong to this thread
        return await to_thread(admit_and_send)
    job = await to_thread(lambda: _admit(prepared))
    if job and not _deferred(job, _transactions(prepared)):  # it ended meanwhile
        return await to_thread(lambda: _send_one(job))
    return job and job[1]


def _send_one(job: Routed) -> Envelope | None:
    adapter, envelope = job
    return envelope if send(adapter, [envelope]) else None


async def to_thread(function: Callable[[], T]) -> T:
    """Call it in a thread, so that it doesn't block the event loop."""
    import asyncio

    def call(loop: object) -> T:
        callers_loop.set(loop)
        return function()

    return await asyncio.to_thread(call, asyncio.get_running_loop())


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
        for in_flight, later, taken in _batches(jobs):
            for adapter, envelopes in by_backend(in_flight).items():
                send(adapter, envelopes)
            for job, open_now in later:
                transactions.defer(job, open_now)
            done += taken
            in_flight.clear()
    except BaseException as error:
        _report(error, done, [envelope for _, envelope in in_flight])
        raise
    return done


_Later = list[tuple[Routed, list[transactions.Transaction]]]


def _batches(jobs: Iterable[Prepared]) -> Iterator[tuple[list[Routed], _Later, int]]:
    """The jobs to send now, those that wait for a commit, and how many prepared jobs they came from."""
    now: list[Routed] = []
    later: _Later = []
    size = taken = 0
    for prepared in jobs:
        if not isinstance(prepared, Prepared):
            raise InvalidArguments(
                f"enqueue_all takes the results of job.prepare(...), and was given a {type(prepared).__name__}."
            )
        job, open_now = _admit(prepared), _transactions(prepared)
        if job and open_now:
            later.append((job, open_now))
        elif job:
            now.append(job)
        size, taken = size + len(prepared.arguments), taken + 1
        # One that waits is handed over at once, since the generator may end its transaction.
        if later or size >= BATCH_BYTES or (job and taken >= job[0].batch_size):
            yield now, later, taken
            now, later, size, taken = [], [], 0, 0
    if taken:
        yield now, later, taken


def _admit(prepared: Prepared) -> Routed | None:
    """The job's envelope and its backend, unless a hook halts it."""
    if prepared.missing:
        raise MissingContext(
            f"{prepared.job.name}: the carried value {prepared.missing!r} is required; set it before enqueuing."
        )
    job = prepared.routed(prepared.envelope())
    try:
        for hook in hooks_for("before_enqueue", prepared.job.name):
            changed = hook(job[1])
            if changed is False:
                raise InvalidOption("A before_enqueue hook returned False. To halt the job, raise unijob.Skip.")
            if isinstance(changed, Envelope):
                job = prepared.routed(_valid(changed))
    except Skip:
        emit("skipped", job[1])
        return None
    except Exception as error:
        emit("enqueue_failed", job[1], Failure.of(error))
        raise
    return job


def _valid(changed: Envelope) -> Envelope:
    try:
        return Envelope.loads(changed.dumps())
    except UnreadableMessage as error:
        raise InvalidOption(f"A before_enqueue hook gave a field a wrong value: {error.__cause__ or error}") from None


def _transactions(prepared: Prepared) -> list[transactions.Transaction]:
    return transactions.open_transactions() if prepared.after_commit and transactions.finders else []


def _deferred(job: Routed, open_now: list[transactions.Transaction]) -> bool:
    if open_now:
        transactions.defer(job, open_now)
    return bool(open_now)


def _report(error: BaseException, sent: int, uncertain: list[Envelope]) -> None:
    maybe = f", the next {len(uncertain):,} may have been" if uncertain else ""
    progress = f"enqueue_all: the first {sent:,} jobs were sent{maybe}, and the rest were not."
    if isinstance(error, UnijobError):
        error.sent, error.uncertain = sent, tuple(uncertain)
        error.args = (f"{error} {progress}",)
    else:
        error.add_note(progress)
