"""RQ's private names, and what differs between its versions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from redis import Redis
from rq import SimpleWorker
from rq.job import Job
from rq.version import VERSION

_STOCK_LOOKUP: Any = vars(Job)["func"]
_BaseWorker: Any = next(cls for cls in SimpleWorker.__mro__ if "work" in vars(cls))
_STOCK_WORK = _BaseWorker.work


class EmbeddedWorker(SimpleWorker):
    """It runs in a thread of `unijob worker`, which has the signals."""

    work = _STOCK_WORK  # `unijob worker` starts its own background

    def _install_signal_handlers(self) -> None:
        pass

    def _set_connection(self, connection: Redis) -> Redis:
        return connection  # RQ would stretch its timeout to minutes

    # A host's `rq suspend` or shutdown commands are not meant for it.

    def subscribe(self) -> None:
        pass

    def check_for_suspension(self, burst: bool) -> None:
        pass


def look_up_functions_with(find: Callable[[Job], Any]) -> None:
    """RQ imports a job's function by its name, and its only hook there is a job class on the command line."""
    Job.func = property(lambda job: find(job) or _STOCK_LOOKUP.fget(job))  # type: ignore[method-assign, assignment]


def around_work(start: Callable[[Any], AbstractContextManager[object]]) -> None:
    """Have each worker of this process work inside `start(worker)`. RQ's only hook is a class on the command line."""

    def work(worker: Any, *args: Any, **kwargs: Any) -> Any:
        with start(worker):
            return _STOCK_WORK(worker, *args, **kwargs)

    _BaseWorker.work = work


def registries_of_tied_jobs(queue: Any) -> list[Any]:
    """Those of jobs that wait for other jobs. The second came with RQ 3."""
    return [queue.deferred_job_registry, *([queue.ready_job_registry] if hasattr(queue, "ready_job_registry") else [])]


def enqueue_in_pipeline(queue: Any, job: Job, pipe: Any) -> None:
    """Before RQ 2, `enqueue_job` starts a transaction, which fails in a pipeline that has begun."""
    (queue._enqueue_job if VERSION.startswith("1.") else queue.enqueue_job)(job, pipeline=pipe)
