"""Enqueuing from a coroutine."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from unijob._adapter.base import Adapter
from unijob._enqueue import transactions
from unijob._enqueue.enqueue import accept, admit, send
from unijob._enqueue.prepared import Prepared
from unijob._enqueue.routing import Routed
from unijob._hooks.events import emit
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob.errors import EnqueueError

T = TypeVar("T")

callers_loop: ContextVar[Any] = ContextVar("unijob.callers_loop", default=None)
"""The event loop that awaits this thread. An inline async job runs on it, where the caller's connections work."""


@dataclass
class _Outages:
    last: dict[Adapter, tuple[float, str]] = field(default_factory=dict)
    """For each backend, this holds when a send last failed, and why."""


async def aenqueue(prepared: Prepared) -> Envelope | None:
    """Do what `enqueue` does, with all that may block in another thread."""
    called = time.monotonic()
    # Transactions are asked for here, since they belong to this thread.
    if not (prepared.after_commit and transactions.open_transactions()):
        return await to_thread(partial(accept, prepared, lambda job: _send(job, called)))
    job = await to_thread(partial(admit, prepared))
    if job is None:
        return None
    still_open = transactions.open_transactions()  # another task may have ended one in the meantime
    if still_open:
        transactions.defer(job, still_open)
        return job.envelope
    return await to_thread(partial(_send, job, called))


def _send(job: Routed, called: float) -> Envelope | None:
    """Send a job, unless a send to its backend has failed since its call.

    Calls that queued for a thread behind a frozen broker must not each wait out a timeout of their own.
    """
    outages = runtime[_Outages].last
    failed_at, reason = outages.get(job.adapter, (called, ""))
    if failed_at > called:
        failure = EnqueueError(f"{job.envelope.job} was not sent, since {reason}")
        emit("enqueue_failed", job.envelope, Failure.of(failure))
        raise failure
    try:
        sent = send(job.adapter, [job.envelope])
    except EnqueueError as error:
        if not error.refusal:  # a broker that refuses one job may well take the others
            outages[job.adapter] = time.monotonic(), str(error)
        raise
    return sent[0] if sent else None


async def to_thread(function: Callable[[], T]) -> T:
    """Call the function in a thread, so that it doesn't block the event loop."""
    import asyncio  # here, since it is slow to import and most producers never need it

    def call(loop: object) -> T:
        callers_loop.set(loop)
        return function()

    return await asyncio.to_thread(call, asyncio.get_running_loop())
