"""What somebody on call should hear first."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, get_args

from unijob._adapter.base import Adapter
from unijob._admin.live import unattended_schedules
from unijob._admin.showing import counted, span
from unijob._admin.status import QueueStatus, Standing, is_only_the_hosts
from unijob._features.heartbeats.records import Beat
from unijob.errors import ConfigurationError, StoreError

Kind = Literal["outage", "store", "workers", "unserved", "latency", "schedule", "failed", "paused"]
"""The kinds stand in the order of their urgency."""

_LATE = 60.0  # seconds of latency


class Problem(NamedTuple):
    kind: Kind
    text: str
    queue: str | None = None


def problems(
    adapters: Mapping[str, Adapter], standings: Mapping[str, Standing], workers: Sequence[Beat] | None
) -> list[Problem]:
    """Return what is wrong, the most urgent first. `workers` is None where they cannot be seen."""
    found = []
    for backend, standing in standings.items():
        if not standing.answered:
            found.append(Problem("outage", f"The backend {backend} does not answer."))
        elif workers:  # with none at all, one sentence says it for every queue
            found += _unserved(backend, adapters[backend], standing, workers, several=len(standings) > 1)
        for queue, status in standing.queues.items():
            name = f"{queue} of {backend}" if len(standings) > 1 else queue
            found += _of_queue(queue, name, status)
    every = [status for standing in standings.values() for status in standing.queues.values()]
    if any(status.paused is None for status in every):
        found.append(Problem("store", "The store does not answer, so pauses, workers and schedules are unknown."))
    else:
        with suppress(ConfigurationError, StoreError):
            found += [Problem("schedule", text) for text in unattended_schedules()]
    if workers == []:
        found.append(Problem("workers", "No worker is running."))
    failed = sum(status.failed or 0 for status in every)
    if any(status.failed is None for status in every):
        found.append(Problem("failed", "The failed jobs cannot be counted now, as when RabbitMQ's are being read."))
    elif failed:
        found.append(Problem("failed", f"{counted(failed)} {'has' if failed == 1 else 'have'} failed."))
    return sorted(found, key=lambda problem: get_args(Kind).index(problem.kind))


def _unserved(
    backend: str, adapter: Adapter, standing: Standing, workers: Sequence[Beat], *, several: bool
) -> Iterator[Problem]:
    its_workers = [worker for worker in workers if worker.backend == backend]
    for queue, status in standing.queues.items():
        waiting = (status.ready or 0) + (status.delayed or 0)
        if not waiting or any(_serves(worker, queue) for worker in its_workers):
            continue
        name = f"{queue} of {backend}" if several else queue
        # A worker that runs only the host's own tasks need not load unijob, and then it has no heartbeat.
        missing = "no worker that unijob can see" if is_only_the_hosts(adapter, queue) else "no worker"
        yield Problem("unserved", f"The queue {name} has {counted(waiting)} and {missing}.", queue)


def _serves(worker: Beat, queue: str) -> bool:
    if worker.queues is None:  # it does not tell
        return True
    return any(queue == served or fnmatchcase(queue, served) for served in worker.queues)


def _of_queue(queue: str, name: str, status: QueueStatus) -> Iterator[Problem]:
    if status.paused and status.ready:
        yield Problem("paused", f"The queue {name} is paused, and holds {counted(status.ready, 'ready job')}.", queue)
    elif status.latency and status.latency >= _LATE:
        yield Problem("latency", f"The queue {name} is behind: a job has waited {span(status.latency)}.", queue)
