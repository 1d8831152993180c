"""Attaching to a host's RQ. Jobs go through RQ's own queues, scheduler and retries."""

import math
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any

from redis import Redis
from redis.client import Pipeline
from rq import Queue, Retry, get_current_job
from rq.job import Job, JobStatus

from unijob._adapter.attached import dead_letters
from unijob._adapter.peeking import envelope_in
from unijob.adapter import (
    DEFAULT_PRIORITY,
    DEFAULT_QUEUE,
    MAX_CRASHES,
    PRIORITIES,
    Capabilities,
    Counts,
    Envelope,
    Native,
    TimeoutLevel,
    Verdict,
    Waiting,
    deliver,
    load_application,
)
from unijob.errors import ConfigurationError
from unijob_engine.redis.client import borrow
from unijob_engine.redis.cursor import Entry, RedisCursor
from unijob_engine.redis.queues import RedisQueues
from unijob_rq.job import BODY_SIZE, ENVELOPE, NO_LIMIT, field_of_each, keys_of, message_id, rq_queue
from unijob_rq.native import adopt_functions, call_in
from unijob_rq.stock import FAILURE_KEPT, in_a_stock_worker

RUN = "unijob_rq.run"
_FIX = "Use RQAdapter(connection, priorities=True), and have workers serve the queues that `unijob check` lists."


class RQAdapter(RedisQueues):
    """Runs jobs on the host's Redis, by the stock `rq worker --with-scheduler`.

        unijob.configure(RQAdapter(connection))

    `serializer` is the one that the host's workers use. With `priorities`, a queue is ten RQ queues, and workers
    have to serve them all, in order. With `adopt`, a job also takes the RQ jobs whose function has its name, or one
    of its aliases.
    """

    front = "L"
    body_size = BODY_SIZE

    def __init__(
        self, connection: Redis, *, serializer: Any = None, priorities: bool = False, adopt: bool = False
    ) -> None:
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
        self._adopts = adopt
        if adopt:
            adopt_functions(self)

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

    def read(self, queue: str, key: str, entries: list[Entry]) -> list[Waiting | None]:
        scheduled = any(key == rq.scheduled_job_registry.key for rq in self._rq_queues(queue))
        with self.talking() as client:
            metas, made = (field_of_each(client, entries, field) for field in ("meta", "created_at"))
        return [
            exists
            and Waiting(
                queue,
                envelope_in(meta or b"", ENVELOPE) or partial(self._native, id, score if scheduled else None),
                delayed=score > time.time() if scheduled else bool(score),
            )
            for (id, score), meta, exists in zip(entries, metas, made, strict=True)
        ]

    def forget(self, key: str, pipe: Pipeline, item: bytes) -> None:
        pipe.delete(*keys_of(item.decode(errors="replace")))

    def cursors(self, queue: str) -> list[RedisCursor]:
        theirs = self._rq_queues(queue)
        waiting = [each.key for rq in theirs for each in (rq.scheduled_job_registry, rq.deferred_job_registry)]
        return [*super().cursors(queue), *(self.cursor(queue, key, "Z") for key in waiting)]

    def queues(self) -> list[str]:
        with self.talking() as client:
            names = [each.name for each in Queue.all(client) if not each.name.startswith("unijob.rq")]  # from a URL
        return [*super().queues(), *(re.sub(r"\.p\d\Z", "", name) if self._can.priority else name for name in names)]

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        counts = super().counts(queues)
        with self.talking() as client:
            for queue, each in counts.items():
                theirs = self._rq_queues(queue)
                scheduled = [rq.scheduled_job_registry.key for rq in theirs]
                tied = [registry.key for rq in theirs for registry in (rq.deferred_job_registry, rq.ready_job_registry)]
                due = sum(client.zcount(key, "-inf", time.time()) for key in scheduled)
                counts[queue] = replace(
                    each,
                    ready=(each.ready or 0) + due,
                    delayed=sum(map(client.zcard, scheduled + tied)) - due,
                    running=sum(
                        client.zcard(rq.started_job_registry.key) + client.llen(rq.intermediate_queue_key)
                        for rq in theirs
                    ),
                )
        return counts

    def verdict(self, queues: Sequence[str]) -> Verdict:
        keys = [rq.failed_job_registry.key for queue in queues for rq in self._rq_queues(queue)]
        with self.talking() as client:  # a score is the time of expiry, or -1 for none
            kept = sum(client.zcard(key) - client.zcount(key, 0, time.time() + FAILURE_KEPT + 1) for key in keys)
        return dead_letters(kept, "RQ's failed registry") or Verdict(True)

    def worker_command(self, queues: Sequence[str]) -> str:
        names = [rq.name for queue in queues for rq in self._rq_queues(queue)]
        options = ' --url "$REDIS_URL"'
        if chosen := self._serializer:
            path = f"{chosen.__module__}.{chosen.__qualname__}" if isinstance(chosen, type) else chosen
            options += f" --serializer {getattr(path, '__name__', path)}"
        start = "rq worker --config MODULE" if self._adopts else "UNIJOB_APP=MODULE rq worker"
        return f"{start}{options} --with-scheduler {' '.join(names)}"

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

    def _native(self, id: bytes, due: float | None) -> Native | str:
        job = Job.fetch(id.decode(), self.client, self._serializer)
        return str(job.meta[ENVELOPE]) if job.func_name == RUN else call_in(job, due)

    def _rq_queues(self, queue: str) -> list[Queue]:
        return [self._rq_queue(queue, level) for level in (PRIORITIES if self._can.priority else [DEFAULT_PRIORITY])]

    def _make_rq_queue(self, queue: str, priority: int) -> Queue:
        name = f"{queue}.p{priority}" if self._can.priority and priority != DEFAULT_PRIORITY else queue
        return rq_queue(name, self.client, self._serializer)


def run() -> None:
    """What a stock RQ worker calls for every job."""
    job = get_current_job()
    assert job is not None
    # A worker that has loaded no application can still put the job off until one that has comes along.
    adapter = load_application(RQAdapter) or RQAdapter(
        job.connection, serializer=job.serializer, priorities=job.origin[-3:-1] == ".p"
    )
    with in_a_stock_worker(job) as stopping:
        crashes = MAX_CRASHES - (job.retries_left or 0)
        deliver(adapter, str(job.meta.get(ENVELOPE)), DEFAULT_QUEUE, crashes=crashes, stopping=stopping)
