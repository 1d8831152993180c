"""Attaching to a host's RQ. Jobs go through RQ's own queues, scheduler and retries."""

import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from typing import Any

from redis import Redis, RedisError
from redis.client import Pipeline
from rq import Queue, Retry, Worker, get_current_job
from rq.job import Job, JobStatus

from unijob.adapter import (
    DEFAULT_PRIORITY,
    DEFAULT_QUEUE,
    MAX_CRASHES,
    PRIORITIES,
    Capabilities,
    Counts,
    Envelope,
    JobFailed,
    TimeoutLevel,
    deliver,
    load_application,
)
from unijob.errors import ConfigurationError
from unijob_brokers.attached import surviving_sigterm
from unijob_brokers.redis.client import borrow
from unijob_brokers.redis.queues import RedisQueues
from unijob_rq.job import ENVELOPE, NO_LIMIT, message_id, rq_queue

_LOOK_EVERY = 0.25
_FIX = "Use RQAdapter(connection, priorities=True), and have workers serve the queues that `unijob check` lists."


class RQAdapter(RedisQueues):
    """Runs jobs on the host's Redis, by the stock `rq worker --with-scheduler`.

        unijob.configure(RQAdapter(connection))

    `serializer` is the one that the host's workers use. With `priorities`, a queue is ten RQ queues, and workers
    have to serve them all, in order.
    """

    def __init__(self, connection: Redis, *, serializer: Any = None, priorities: bool = False) -> None:
        if not isinstance(connection, Redis):
            raise ConfigurationError(f"RQAdapter takes a redis.Redis, and was given a {type(connection).__name__}.")
        self.url, self.client = borrow("rq", connection)
        self.name = f"RQ on {self.url}"
        self.namespace = "unijob-attached.rq"
        self._serializer = serializer
        self._can = Capabilities(
            priority=priorities,
            timeout=TimeoutLevel.INTERRUPTS,
            fixes={"priority": _FIX},
            supplied=frozenset({"priority", "timeout", "retry"}),
        )
        self._rq_queue = cache(self._make_rq_queue)

    def capabilities(self, queue: str) -> Capabilities:
        return self._can

    def ready_key(self, queue: str, priority: int) -> str:
        return str(self._rq_queue(queue, priority).key)

    def push(self, pipe: Pipeline, envelope: Envelope) -> None:
        queue = self._rq_queue(envelope.queue, envelope.priority)
        queue.enqueue_job(self._job(queue, envelope), pipeline=pipe)

    def hold(self, pipe: Pipeline, envelope: Envelope, due: float) -> None:
        queue = self._rq_queue(envelope.queue, envelope.priority)
        # Rounded up, since RQ rounds down.
        queue.schedule_job(self._job(queue, envelope), datetime.fromtimestamp(math.ceil(due), UTC), pipeline=pipe)

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        counts = super().counts(queues)
        with self.talking() as client:
            for queue, each in counts.items():
                theirs = self._rq_queues(queue)
                scheduled = [rq.scheduled_job_registry.key for rq in theirs]
                due = sum(client.zcount(key, "-inf", time.time()) for key in scheduled)
                counts[queue] = replace(
                    each,
                    ready=(each.ready or 0) + due,
                    delayed=sum(map(client.zcard, scheduled)) - due,
                    running=sum(client.zcard(rq.started_job_registry.key) for rq in theirs),
                )
        return counts

    def worker_command(self, queues: Sequence[str]) -> str:
        names = [rq.name for queue in queues for rq in self._rq_queues(queue)]
        options = ' --url "$REDIS_URL"'
        if chosen := self._serializer:
            path = f"{chosen.__module__}.{chosen.__qualname__}" if isinstance(chosen, type) else chosen
            options += f" --serializer {getattr(path, '__name__', path)}"
        return f"UNIJOB_APP=MODULE rq worker{options} --with-scheduler {' '.join(names)}"

    def risks(self, queues: Sequence[str]) -> list[str]:
        risks = [
            *super().risks(queues),
            "Delayed jobs and retries wait until a worker of their queue runs --with-scheduler.",
            "A killed worker's job comes back only at another worker's maintenance, after ten minutes or more. "
            "Lower --maintenance-interval and --job-monitoring-interval.",
        ]
        if len(queues) > 1 or self._can.priority:
            risks.append(
                "An RQ worker that serves several queues pops a job before recording it, so a kill just then loses it. "
                "Give each worker one queue, or use an rq+redis:// URL."
            )
        return risks

    def _job(self, queue: Queue, envelope: Envelope) -> Job:
        job: Job = queue.create_job(
            "unijob_rq.run",
            job_id=message_id(envelope.id),
            description=envelope.job,
            meta={ENVELOPE: envelope.dumps()},  # RQ logs arguments
            timeout=NO_LIMIT,
            result_ttl=0,
            retry=Retry(MAX_CRASHES),  # what makes RQ run a job again after its process died
            status=JobStatus.QUEUED,
        )
        return job

    def _rq_queues(self, queue: str) -> list[Queue]:
        return [self._rq_queue(queue, level) for level in (PRIORITIES if self._can.priority else [DEFAULT_PRIORITY])]

    def _make_rq_queue(self, queue: str, priority: int) -> Queue:
        name = f"{queue}.p{priority}" if self._can.priority and priority != DEFAULT_PRIORITY else queue
        return rq_queue(name, self.client, self._serializer)


class _AskedToStop:
    """A worker notes that in its hash on Redis, which is read a few times a second at the most."""

    def __init__(self, client: Redis, job: Job) -> None:
        self._client = client
        self._key = f"{Worker.redis_worker_namespace_prefix}{job.worker_name}"
        self._asked = False
        self._next_look = time.monotonic() + _LOOK_EVERY

    def __call__(self) -> bool:
        if not self._asked and time.monotonic() >= self._next_look:
            with suppress(RedisError):
                self._asked = bool(self._client.hexists(self._key, "shutdown_requested_date"))
            self._next_look = time.monotonic() + _LOOK_EVERY
        return self._asked


def run() -> None:
    """What a stock RQ worker calls for every job."""
    job = get_current_job()
    assert job is not None
    # A worker that has loaded no application can still put the job off until one that has comes along.
    adapter = load_application()
    if not isinstance(adapter, RQAdapter):
        adapter = RQAdapter(job.connection, serializer=job.serializer, priorities=job.origin[-3:-1] == ".p")
    crashes = MAX_CRASHES - (job.retries_left or 0)
    try:
        with surviving_sigterm(in_a_child=os.environ.get("RQ_JOB_ID") == job.id) as signalled:
            payload, asked = str(job.meta.get(ENVELOPE)), _AskedToStop(adapter.client, job)
            deliver(adapter, payload, DEFAULT_QUEUE, crashes=crashes, stopping=lambda: signalled() or asked())
    except JobFailed:
        # The core has seen to it. RQ is to log and count the failure, but neither retry the job nor keep it.
        job.retries_left, job.failure_ttl = 0, 1
        raise
