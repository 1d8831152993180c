"""What `rq info` and RQ's dashboards show of a worker: its state, its counts and the jobs that it runs.

RQ's own worker writes those for each job, which takes longer than a short job. Here they are written once a second, so
a job shows as started only if it runs at that moment.
"""

import math
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

from redis import Redis
from rq import Worker as RQWorker
from rq.serializers import JSONSerializer
from rq.version import VERSION
from rq.worker_registration import clean_worker_registry

from unijob._threads import Periodic
from unijob.adapter import PRIORITIES, Answer
from unijob_engine.consumer import Delivery
from unijob_engine.loop import MonitorReporter
from unijob_engine.redis.engine import RedisEngine
from unijob_rq.managed.format import RQFormat

_REPORT_EVERY = 1.0
_HEARTBEAT_EVERY = 30.0
_TIDY_EVERY = 600.0
_FAREWELL = 1.0


class RQReporter(MonitorReporter):
    """RQ sees one worker for each `unijob worker`, however many jobs that runs at once."""

    def __init__(self, engine: RedisEngine, format: RQFormat, queues: Sequence[str]) -> None:
        self._engine = engine
        self._format = format
        self._queues = [format.rq_queue(queue, priority) for queue in queues for priority in PRIORITIES]
        # It is only a record, and never works. RQ stretches the timeout of the client that a worker is made with.
        self._record: Any = RQWorker(
            self._queues, connection=Redis(), serializer=JSONSerializer, prepare_for_work=False
        )
        self._record.connection = engine.draining
        self._record.hostname, self._record.pid = socket.gethostname(), os.getpid()

        self._lock = threading.Lock()
        self._running: dict[Delivery, float] = {}
        """When each delivery started."""
        self._succeeded = self._failed = 0
        self._working_time = 0.0

        self._shown: set[Delivery] = set()
        self._shown_counts = (0, 0)
        self._next_heartbeat = self._next_tidy = -math.inf
        self._reporting = Periodic("Reporting to RQ's monitors", self._report, _REPORT_EVERY)

    def __enter__(self) -> Self:
        self._reporting.start(at_once=True)
        return self

    def __exit__(self, *error: object) -> None:
        self._reporting.stop(_FAREWELL)
        # In a thread too, so that a Redis which does not answer cannot hold up the stop.
        Periodic("Reporting to RQ's monitors", self._leave, _FAREWELL).start(at_once=True).stop(_FAREWELL)

    def started(self, delivery: Delivery, payload: str) -> None:
        with self._lock:
            self._running[delivery] = time.monotonic()

    def ended(self, delivery: Delivery, answer: Answer) -> None:
        with self._lock:
            self._working_time += time.monotonic() - self._running.pop(delivery)
            if answer.failure and answer.parked:
                self._failed += 1
            elif not answer.unsettled:
                self._succeeded += 1

    def _report(self) -> None:
        with self._lock:
            running, counts = set(self._running), (self._succeeded, self._failed)
            working_time = timedelta(seconds=self._working_time)
        now, record = time.monotonic(), self._record
        heartbeat_is_due = now >= self._next_heartbeat
        if not heartbeat_is_due and running == self._shown and counts == self._shown_counts:
            return
        with self._engine.talking() as client:
            if not client.hexists(record.key, "birth"):  # at the start, and after Redis has come back empty
                client.delete(record.key)
                record.register_birth()
        with self._pipeline() as pipe:
            self._show_as_started(pipe, running)
            record.set_state("busy" if running else "idle", pipe)
            totals = {
                "successful_job_count": counts[0],
                "failed_job_count": counts[1],
                "total_working_time": working_time.total_seconds(),
            }
            pipe.hset(record.key, mapping=totals)
            record.heartbeat(pipeline=pipe)
        self._shown, self._shown_counts, self._next_heartbeat = running, counts, now + _HEARTBEAT_EVERY
        if now >= self._next_tidy:
            self._next_tidy = now + _TIDY_EVERY
            self._forget_dead_workers()

    def _show_as_started(self, pipe: Any, running: set[Delivery]) -> None:
        for delivery in self._shown - running:
            pipe.zrem(self._started_registry(delivery), self._entry(delivery))
        expiry = time.time() + self._record.worker_ttl
        for delivery in running:
            pipe.zadd(self._started_registry(delivery), {self._entry(delivery): expiry})

    def _started_registry(self, delivery: Delivery) -> str:
        return str(self._format.rq_queue(delivery.queue, delivery.priority).started_job_registry.key)

    def _entry(self, delivery: Delivery) -> str:
        """From RQ 2 on, that registry holds executions, which are named by their job and an id of their own."""
        job_id = delivery.item.decode()
        return job_id if VERSION.startswith("1.") else f"{job_id}:{self._record.name}"

    def _forget_dead_workers(self) -> None:
        """RQ's own maintenance would fail their jobs, which the engine has requeued, and tidy the host's keys too."""
        with self._pipeline() as pipe:
            for queue in self._queues:
                pipe.zremrangebyscore(queue.started_job_registry.key, 0, time.time())
        with self._engine.talking():
            for queue in self._queues:
                clean_worker_registry(queue)

    def _leave(self) -> None:
        with self._pipeline() as pipe:
            self._show_as_started(pipe, set())
        with self._engine.talking() as client:
            self._record.register_death()
            client.delete(self._record.key)  # RQ would keep it for a minute

    @contextmanager
    def _pipeline(self) -> Iterator[Any]:
        with self._engine.talking() as client, client.pipeline() as pipe:
            yield pipe
            pipe.execute()
