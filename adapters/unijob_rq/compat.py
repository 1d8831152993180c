"""RQ's private names, and what differs between its versions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from rq import SimpleWorker
from rq.job import Job
from rq.version import VERSION

_STOCK_LOOKUP: Any = vars(Job)["func"]
_BaseWorker: Any = next(cls for cls in SimpleWorker.__mro__ if "work" in vars(cls))
_STOCK_WORK = _BaseWorker.work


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
    """Return the registries of the jobs that wait for other jobs."""
    registries = [queue.deferred_job_registry]
    if hasattr(queue, "ready_job_registry"):  # it came with RQ 3
        registries.append(queue.ready_job_registry)
    return registries


def enqueue_in_pipeline(queue: Any, job: Job, pipe: Any) -> None:
    """Before RQ 2, `enqueue_job` starts a transaction, which fails in a pipeline that has begun."""
    if VERSION.startswith("1."):
        queue._enqueue_job(job, pipeline=pipe)
    else:
        queue.enqueue_job(job, pipeline=pipe)
