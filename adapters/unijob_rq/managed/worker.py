"""RQ's workers, one for each thread, fed by the engine."""

import logging
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from redis import RedisError
from rq import Queue
from rq.job import Job
from rq.serializers import JSONSerializer
from rq.timeouts import BaseDeathPenalty
from rq.worker import WorkerStatus
from rq.worker_registration import clean_worker_registry

from unijob.adapter import PRIORITIES, Parked, Worker, send_again
from unijob.errors import UnreadableMessage
from unijob_engine.consumer import Delivery, Handle, set_log_level
from unijob_engine.lease_consumer import LeaseConsumer
from unijob_engine.redis.engine import RedisEngine
from unijob_rq.compat import EmbeddedWorker
from unijob_rq.job import ENVELOPE, NO_LIMIT, PARKED
from unijob_rq.managed.format import RQFormat

log = logging.getLogger("unijob")

_HEARTBEAT_EVERY = 30.0
# A stock job's other fields can name callbacks to import and URLs to call.
_TRUSTED = {b"data", b"created_at", b"enqueued_at", b"origin", b"description"}


def work(engine: RedisEngine, core: Worker) -> None:
    set_log_level(core.log_level, "rq", "rq.worker", "rq.job", "rq.queue")
    current: dict[int, _Worker] = {}

    def keep_working(slot: int) -> None:
        while not core.stopping.is_set():
            try:
                current[slot] = _Worker(engine, consumer, core, tidies=slot == 0)
                current[slot].work()  # RQ's worker quits at any error from Redis
            except RedisError as error:
                log.warning("RQ's worker lost Redis, and starts again: %s", engine.url.scrub(str(error)))
            core.stopping.wait(1)

    with LeaseConsumer(engine, core) as consumer:
        threads = [threading.Thread(target=keep_working, args=[n], daemon=True) for n in range(core.concurrency)]
        for thread in threads:
            thread.start()
        while not core.stopping.wait(_HEARTBEAT_EVERY):
            for worker in list(current.values()):
                worker.show_alive()
        for thread in threads:
            thread.join()


class DeliveredJob(Job):
    handle: Handle

    def restore(self, raw_data: dict[bytes, bytes]) -> None:
        super().restore({field: value for field, value in raw_data.items() if field in _TRUSTED})
        self.timeout = NO_LIMIT

    def perform(self) -> None:
        self.handle.run()
        if self.handle.error:
            raise self.handle.error


class _NoDeathPenalty(BaseDeathPenalty):
    """Timeouts are the core's, and RQ's alarm works only on the main thread."""

    def setup_death_penalty(self) -> None:
        pass

    def cancel_death_penalty(self) -> None:
        pass


class _Worker(EmbeddedWorker):
    death_penalty_class = _NoDeathPenalty
    log_result_lifespan = False

    def __init__(self, engine: RedisEngine, consumer: LeaseConsumer, core: Worker, *, tidies: bool) -> None:
        assert isinstance(engine.format, RQFormat)
        self._format = engine.format
        queues = [self._format.rq_queue(queue, priority) for queue in core.queues for priority in PRIORITIES]
        # With no default handler, RQ counts a failure but keeps no job for it: the core has parked it.
        super().__init__(
            queues,
            connection=engine.draining,
            serializer=JSONSerializer,
            default_result_ttl=0,
            disable_default_exception_handler=True,
        )
        self._engine = engine
        self._consumer = consumer
        self._core = core
        self._tidies = tidies

    def dequeue_job_and_maintain_ttl(self, timeout: int | None, max_idle_time: int | None = None) -> Any:
        while not self._core.stopping.is_set():
            if found := self._consumer.take(self._read):
                job, queue = found
                self.log.info("Worker %s: %s: %s (%s)", self.name, queue.name, job.description, job.id)
                return found
            if self.get_state() != WorkerStatus.IDLE:
                self.set_state(WorkerStatus.IDLE)
        return None

    def execute_job(self, job: Any, queue: Queue) -> None:
        try:
            self.perform_job(job, queue, self.prepare_execution(job))
        finally:
            job.handle.finish()

    def handle_execution_ended(self, job: Job, queue: Queue, heartbeat_ttl: int) -> None:
        job.ended_at = datetime.now(UTC)

    def handle_job_success(self, job: Any, queue: Queue, started_job_registry: Any, execution: Any) -> None:
        """RQ's own takes eight round trips. Our jobs have no result or dependents, and the engine deletes them."""
        with self.connection.pipeline() as pipe:
            self.increment_successful_job_count(pipe)
            self.increment_total_working_time(job.ended_at - job.started_at, pipe)
            self.cleanup_execution(job, pipe, execution)
            self.set_state(WorkerStatus.IDLE, pipe)
            pipe.execute()

    def handle_exception(self, job: Any, *exc_info: Any) -> None:
        if exc_info[1] is not job.handle.error:
            super().handle_exception(job, *exc_info)

    def heartbeat(self, timeout: int | None = None, pipeline: Any = None) -> None:
        """RQ sends two for each job, where `show_alive` is enough."""

    def show_alive(self) -> None:
        """Keep RQ's monitoring from taking an idle worker or a long job for a dead one."""
        with suppress(RedisError):
            super().heartbeat()
            for execution in list(self.executions.values()):
                with self.connection.pipeline() as pipe:
                    execution.heartbeat(execution.job.started_job_registry, self.worker_ttl, pipe)
                    pipe.execute()

    def run_maintenance_tasks(self) -> None:
        """Forget dead workers and their runs. RQ's own would fail those jobs, and tidy the host's keys too."""
        self.last_cleaned_at = datetime.now(UTC)  # type: ignore[assignment]
        for queue in self.queues if self._tidies else ():  # it reads every worker's record, so one thread does it
            clean_worker_registry(queue)
            self.connection.zremrangebyscore(queue.started_job_registry.key, 0, time.time())

    def _read(self, delivery: Delivery) -> tuple[Job, Queue] | None:
        id = delivery.item.decode()
        if id.startswith(PARKED):  # somebody requeued it with RQ's own tools
            self._engine.visit_parked(delivery.queue, id.removeprefix(PARKED), self._retry)
            return None
        job = DeliveredJob(id, self.connection, JSONSerializer)
        with self._engine.talking():
            fields = self._format.fields(delivery.item)
        if not fields:  # its lease ran out, and then its first worker finished it
            return None
        job.restore(fields)
        job.func_name  # noqa: B018 (RQ reads it outside its error handling)
        job.handle = Handle(self._consumer, delivery, fields[ENVELOPE.encode()].decode())
        return job, self._format.rq_queue(delivery.queue, delivery.priority)

    def register_death(self) -> None:
        super().register_death()  # type: ignore[no-untyped-call]
        self.connection.delete(self.key)  # RQ would keep it for a minute

    def _retry(self, parked: Parked) -> bool:
        with suppress(UnreadableMessage):
            send_again(self._engine, parked.revived())
            return True
        return False
