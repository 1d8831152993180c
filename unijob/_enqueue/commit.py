"""Sending the jobs that waited for a commit."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from unijob._adapter.base import Adapter
from unijob._enqueue.bulk import batches
from unijob._enqueue.enqueue import send, try_to_send
from unijob._enqueue.outbox import BATCH, Outbox
from unijob._enqueue.routing import by_backend
from unijob._enqueue.transactions import Pending
from unijob._fork import PerProcess
from unijob._hooks.events import emit
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob._timings import timings
from unijob.errors import EnqueueError, StoreError

log = logging.getLogger("unijob")


@dataclass
class _Outages:
    down: set[Adapter] = field(default_factory=set)
    """The backends whose last send after a commit failed. No commit waits for those."""
    trying: PerProcess[threading.Semaphore] = field(default_factory=lambda: PerProcess(lambda: threading.Semaphore(4)))


def release(committed: Iterable[Pending]) -> None:
    """Send the jobs that this commit was the last for. Only one without a row can make this raise."""
    in_memory, with_rows = [], defaultdict(list)
    for each in committed:
        if not each.committed():
            continue
        if each.outbox:
            with_rows[each.outbox, each.job.adapter].append(each)
        else:
            in_memory.append(each)
    outages = runtime[_Outages]
    for (outbox, adapter), jobs in with_rows.items():
        if adapter not in outages.down:
            _send_rows(outbox, adapter, jobs)
        elif outages.trying.get().acquire(blocking=False):  # that is also how it learns that the broker is back
            threading.Thread(target=_try_in_background, args=[outbox, adapter, jobs], daemon=True).start()
        else:
            _leave(jobs)
    _send_from_memory(in_memory)


def _send_rows(outbox: Outbox, adapter: Adapter, jobs: list[Pending]) -> None:
    down, done = runtime[_Outages].down, 0
    try:
        for envelopes in batches((each.job.envelope for each in jobs), min(adapter.batch_size, BATCH)):
            batch = jobs[done : done + len(envelopes)]
            if time.monotonic() - batch[0].written_at > timings.lease / 3:  # a relay may be about to take them
                ours = {row.id for row in outbox.claim_own([each.row for each in batch])}
                batch = [each for each in batch if each.row in ours]
            if batch:
                try_to_send(adapter, [each.job.envelope for each in batch])
                down.discard(adapter)
            done += len(envelopes)
            if batch:
                outbox.delete([each.row for each in batch])
    except Exception as error:  # raised, it would pass for a failed commit
        if isinstance(error, EnqueueError):
            down.add(adapter)
        unexpected = not isinstance(error, EnqueueError | StoreError)
        log.warning("Jobs stay in the outbox, from which a worker will send them. %s", error, exc_info=unexpected)
        _leave(jobs[done:])


def _try_in_background(outbox: Outbox, adapter: Adapter, jobs: list[Pending]) -> None:
    try:
        _send_rows(outbox, adapter, jobs)
        outbox.close()
    finally:
        runtime[_Outages].trying.get().release()


def _leave(jobs: list[Pending]) -> None:
    for each in jobs:
        emit("outboxed", each.job.envelope)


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
                    outage, unsent = error, unsent + batch
    if unsent:
        cause = next(error for error in errors if isinstance(error, EnqueueError))
        failure = EnqueueError(
            f"The transaction is committed, but {len(unsent):,} of its jobs may not be sent. {cause}"
        )
        failure.unsent = failure.uncertain = tuple(unsent)
        raise failure from cause.__cause__
    if errors:
        raise errors[0]
