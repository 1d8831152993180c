"""Attaching to a host's RQ. Jobs go through RQ's own queues, scheduler and retries."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from redis import Redis
from redis.client import Pipeline
from rq import Queue, Retry, get_current_job
from rq.job import Job, JobStatus

from unijob.adapter import (
    DEFAULT_QUEUE,
    MAX_CRASHES,
    Capabilities,
    Envelope,
    Serving,
    TimeoutLevel,
    deliver,
    load_application,
    reporting,
    require_version,
    start_background,
)
from unijob.errors import ConfigurationError
from unijob_rq.compat import around_work, enqueue_in_pipeline
from unijob_rq.host import PRIORITY_SUFFIX, RUN, HostQueues
from unijob_rq.job import ENVELOPE, NO_LIMIT, message_id
from unijob_rq.native import adopt_functions
from unijob_rq.stock import in_a_stock_worker

_FIX = "Use RQAdapter(connection, priorities=True), and have workers serve the queues that `unijob check` lists."


class RQAdapter(HostQueues):
    """Runs jobs on the host's Redis, by the stock `rq worker`.

        unijob.configure(RQAdapter(connection))

    `serializer` is the one that the host's workers use. With `priorities`, a queue is ten RQ queues, and workers
    have to serve them all, in order. With `adopt`, a job also takes the RQ jobs whose function has its name, or one
    of its aliases.
    """

    def __init__(
        self, connection: Redis, *, serializer: Any = None, priorities: bool = False, adopt: bool = False
    ) -> None:
        if not isinstance(connection, Redis):
            raise ConfigurationError(f"RQAdapter takes a redis.Redis, and was given a {type(connection).__name__}.")
        require_version("RQAdapter", rq="1.16", redis="4.6")
        super().__init__(connection, serializer, priorities)
        self.name = f"RQ on {self.url}"
        self._can = Capabilities(
            priority=priorities,
            timeout=TimeoutLevel.INTERRUPTS,
            fixes={"priority": _FIX},
            supplied=frozenset({"priority", "delay", "timeout", "retry"}),
        )
        self._can_elsewhere = replace(self._can, usual_worker_reads=False)
        self._in_worker = False
        around_work(self._working)
        if adopt:
            adopt_functions(self)

    @contextmanager
    def _working(self, worker: Any) -> Iterator[None]:
        self._in_worker = True
        try:
            with start_background(self, Serving(self.our_names(worker.queue_names()), 1)):
                yield
        finally:
            self._in_worker = False

    def capabilities(self, queue: str) -> Capabilities:
        return self._can if queue == DEFAULT_QUEUE else self._can_elsewhere

    def push(self, pipe: Pipeline, envelope: Envelope) -> None:
        queue = self._rq_queue(envelope.queue, envelope.priority)
        enqueue_in_pipeline(queue, self._job(queue, envelope), pipe)

    def hold(self, pipe: Pipeline, envelope: Envelope, due: float) -> None:
        queue = self._rq_queue(envelope.queue, envelope.priority)
        # Rounded up, since RQ rounds down.
        queue.schedule_job(self._job(queue, envelope), datetime.fromtimestamp(math.ceil(due), UTC), pipeline=pipe)

    def worker_command(self, queues: Sequence[str]) -> str:
        names = [rq.name for queue in queues for rq in self._rq_queues(queue)]
        options = ' --url "$REDIS_URL"'
        if self._serializer:
            options += f" --serializer {_import_path(self._serializer)}"
        return f"rq worker --config MODULE{options} {' '.join(names)}"

    def risks(self, queues: Sequence[str]) -> list[str]:
        risks = [
            *super().risks(queues),
            "A worker that has only UNIJOB_APP, and no --config, loads unijob just for each job. It relays no outbox, "
            "and needs --with-scheduler for delays, retries and limits.",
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
            RUN,
            job_id=message_id(envelope.id),
            description=envelope.job,
            meta={ENVELOPE: envelope.dumps()},  # RQ logs arguments
            timeout=NO_LIMIT,
            result_ttl=0,
            retry=Retry(MAX_CRASHES),  # what makes RQ run a job again after its process died
            status=JobStatus.QUEUED,
        )
        return job


def _import_path(serializer: Any) -> str:
    """RQ takes a class, a module or the path of either."""
    if isinstance(serializer, type):
        return f"{serializer.__module__}.{serializer.__qualname__}"
    return str(getattr(serializer, "__name__", serializer))


def run() -> None:
    """A stock RQ worker calls this for every job."""
    job = get_current_job()
    assert job is not None
    adapter = load_application(RQAdapter)
    if adapter is None:
        # A worker that has loaded no application can still put the job off until one that has comes along.
        priorities = bool(PRIORITY_SUFFIX.search(job.origin))
        adapter = RQAdapter(job.connection, serializer=job.serializer, priorities=priorities)
    assert isinstance(adapter, RQAdapter)
    adapter._in_worker = True  # also in a process that the worker has spawned
    with reporting("rq.worker"), in_a_stock_worker(job) as stopping:
        crashes = MAX_CRASHES - (job.retries_left or 0)
        deliver(adapter, str(job.meta.get(ENVELOPE)), DEFAULT_QUEUE, crashes=crashes, stopping=stopping)
