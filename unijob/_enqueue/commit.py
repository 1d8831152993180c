"""Sending the jobs that waited for a commit."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from unijob._adapter.base import Adapter
from unijob._enqueue.bulk import batches
from unijob._enqueue.enqueue import send
from unijob._enqueue.outbox import Outbox
from unijob._enqueue.routing import by_backend
from unijob._enqueue.rows import RowToSend, in_batches, send_rows
from unijob._enqueue.transactions import Pending
from unijob._fork import PerProcess
from unijob._hooks.events import emit
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob._threads import in_the_background
from unijob._timings import timings
from unijob.errors import EnqueueError, StoreError, UnijobError

log = logging.getLogger("unijob")

_MOST_IN_THE_BACKGROUND = 4


@dataclass
class _Outages:
    down: set[Adapter] = field(default_factory=set)
    """The backends whose last send after a commit failed. No commit waits for those."""
    trying: PerProcess[threading.Semaphore] = field(
        default_factory=lambda: PerProcess(lambda: threading.Semaphore(_MOST_IN_THE_BACKGROUND))
    )


def release(committed: Iterable[Pending]) -> None:
    """Send the jobs that this commit was the last for. Only one without a row can make this raise."""
    send_committed([each for each in committed if each.committed()])


def send_committed(committed: Iterable[Pending]) -> None:
    """Send jobs whose transactions have all committed."""
    in_memory, with_rows = [], defaultdict(list)
    for each in committed:
        if each.outbox:
            with_rows[each.outbox, each.job.adapter].append(each)
        else:
            in_memory.append(each)
    outages = runtime[_Outages]
    for (outbox, adapter), jobs in with_rows.items():
        if adapter not in outages.down:
            _send_with_rows(outbox, adapter, jobs)
        elif outages.trying.get().acquire(blocking=False):  # that is also how it learns that the broker is back
            arguments = outbox, adapter, jobs
            threading.Thread(target=_try_in_background, args=arguments, name="unijob-outbox", daemon=True).start()
        else:
            for each in jobs:
                emit("outboxed", each.job.envelope)
    _send_from_memory(in_memory)


def _send_with_rows(outbox: Outbox, adapter: Adapter, jobs: list[Pending]) -> None:
    """Whatever is not sent now is left to a relay. An error that was raised would pass for a failed commit."""
    down = runtime[_Outages].down
    written_at = min(each.written_at for each in jobs)
    waiting = deque(in_batches([RowToSend(each.row, each.job.envelope) for each in jobs], adapter))
    left: list[RowToSend] = []
    trouble: Exception | None = None
    try:
        while waiting:
            if time.monotonic() - written_at > timings.lease / 3:  # a relay may be about to take them
                waiting[0] = _still_ours(outbox, waiting[0])
            batch = waiting.popleft()
            if isinstance(trouble, StoreError) and batch and batch[0].needs_the_store:
                left += batch  # each would wait out a timeout of its own
                continue
            unsent = send_rows(outbox, adapter, batch) if batch else None
            if not unsent:
                down.discard(adapter)
                continue
            left += unsent.rows
            trouble = unsent.error
            if unsent.refusal:
                down.discard(adapter)
            elif isinstance(trouble, EnqueueError):
                down.add(adapter)
                break
    except Exception as error:  # the outbox itself has failed
        trouble = error
    if trouble:
        trace = None if isinstance(trouble, UnijobError) else trouble
        log.warning("Jobs stay in the outbox, from which a worker will send them. %s", trouble, exc_info=trace)
    for batch in (left, *waiting):
        for row in batch:
            emit("outboxed", row.envelope)


def _still_ours(outbox: Outbox, batch: list[RowToSend]) -> list[RowToSend]:
    claimed = {row.id for row in outbox.claim_own([row.id for row in batch])}
    return [row for row in batch if row.id in claimed]


def _try_in_background(outbox: Outbox, adapter: Adapter, jobs: list[Pending]) -> None:
    try:
        with in_the_background():
            _send_with_rows(outbox, adapter, jobs)
            outbox.close()
    finally:
        runtime[_Outages].trying.get().release()


def _send_from_memory(jobs: list[Pending]) -> None:
    """Every backend is tried, and then the first failure is raised."""
    errors: list[BaseException] = []
    unsent: list[Envelope] = []
    for adapter, envelopes in by_backend(each.job for each in jobs).items():
        outage = None
        for batch in batches(envelopes, adapter.batch_size):
            if outage:  # each batch would wait out a timeout of its own
                for envelope in batch:
                    emit("enqueue_failed", envelope, Failure.of(outage))
                unsent += batch
                continue
            try:
                send(adapter, batch)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # inline, a job's own
                errors.append(error)
                if isinstance(error, EnqueueError) and not adapter.in_caller:
                    unsent += [envelope for envelope in batch if envelope.id not in error.confirmed]
                    if not error.refusal:
                        outage = error
    if unsent:
        cause = next(error for error in errors if isinstance(error, EnqueueError))
        failure = EnqueueError(
            f"The transaction is committed, but {len(unsent):,} of its jobs may not be sent. {cause}"
        )
        failure.unsent = failure.uncertain = tuple(unsent)
        raise failure from cause.__cause__
    if errors:
        raise errors[0]
