"""A delivery inside a host's own RQ worker."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from redis import Redis, RedisError
from rq import Worker
from rq.job import Job

from unijob.adapter import JobFailed, end_job_process, surviving_sigterm
from unijob_engine.redis.client import borrow

FAILURE_KEPT = 1
"""For so many seconds RQ keeps its own record of a job that unijob has parked."""

_LOOK_EVERY = 0.25


@contextmanager
def in_a_stock_worker(job: Job) -> Iterator[Callable[[], bool]]:
    """Stand around a delivery, and give a test for whether the worker has been asked to stop."""
    asked = _AskedToStop(job)
    in_a_work_horse = os.environ.get("RQ_JOB_ID") == job.id
    try:
        with surviving_sigterm(in_a_child=in_a_work_horse) as signalled:
            yield lambda: signalled() or asked()
    except JobFailed:
        # The core has seen to it. RQ is to log and count the failure, but neither retry the job nor keep it.
        job.retries_left, job.failure_ttl = 0, FAILURE_KEPT
        raise
    finally:
        if in_a_work_horse:  # it ends with its one job, and runs no exit handlers
            end_job_process()


class _AskedToStop:
    """A worker notes a request to stop in its hash on Redis, which is read a few times a second at the most."""

    def __init__(self, job: Job) -> None:
        self._connection = job.connection
        self._client: Redis | None = None
        self._key = f"{Worker.redis_worker_namespace_prefix}{job.worker_name}"
        self._asked = False
        self._next_look = time.monotonic() + _LOOK_EVERY

    def __call__(self) -> bool:
        if not self._asked and time.monotonic() >= self._next_look:
            with suppress(RedisError):
                self._client = self._client or borrow("rq", self._connection)[1]
                self._asked = bool(self._client.hexists(self._key, "shutdown_requested_date"))
            self._next_look = time.monotonic() + _LOOK_EVERY
        return self._asked
