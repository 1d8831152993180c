"""Attaching to a host's Huey. Jobs go through its own storage and schedule, whichever storage that is."""

import inspect
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from huey import Huey
from huey.api import Task
from huey.consumer import Worker
from huey.storage import BaseSqlStorage, BaseStorage, RedisStorage

from unijob.adapter import (
    DEFAULT_PRIORITY,
    DEFAULT_QUEUE,
    Adapter,
    Capabilities,
    Counts,
    Envelope,
    InlineAdapter,
    JobFailed,
    Parked,
    TimeoutLevel,
    deliver,
)
from unijob.errors import ConfigurationError
from unijob_brokers.attached import AttachedAdapter, callers_name_for
from unijob_brokers.reach import url_of
from unijob_brokers.redis.client import durability_risks, url_for
from unijob_huey import leasing

_FAILED = "unijob:failed:"
_FIXES = {
    "queue": 'A Huey has one queue; send the job there with configure(overrides={"*": {"queue": "default"}}).',
    "priority": "This storage has no priorities; use PriorityRedisHuey or SqliteHuey.",
}


class HueyAdapter(AttachedAdapter):
    """Runs jobs on the host's Huey, by the stock `huey_consumer`. The host's other tasks are left as they are.

    unijob.configure(HueyAdapter(huey))
    """

    def __init__(self, huey: Huey) -> None:
        if not isinstance(huey, Huey):
            raise ConfigurationError(f"HueyAdapter takes a Huey, and was given a {type(huey).__name__}.")
        self._huey = huey
        self._variable = callers_name_for(huey) or "huey"
        self.name = f"the Huey {huey.name!r}"
        self._immediate = InlineAdapter(self.name, "It runs tasks in the caller; turn its immediate mode off.")

        def run(name: str, payload: str, task: Any) -> None:
            crashes = getattr(task.receipt, "crashes", 0)
            deliver(self, payload, DEFAULT_QUEUE, crashes=crashes, hold=True, stopping=_stop_flag().is_set)

        run.__module__ = "unijob"  # stored messages name the task unijob.run
        try:
            self._stored = _Stored(huey, huey.task(task_base=_Task, context=True)(run))
        except ValueError:
            raise ConfigurationError(f"{self.name} has a HueyAdapter already; use that one.") from None

        @huey.post_execute(name="unijob")  # type: ignore[untyped-decorator]
        def forget_the_error(task: Any, value: Any, error: Any) -> None:
            if isinstance(error, JobFailed):  # Huey would keep it for ever
                huey.delete(task.id)

    @property
    def behind(self) -> Adapter:
        return self._immediate if self._huey.immediate else self._stored

    def worker_command(self, queues: Sequence[str]) -> str:
        return f"huey_consumer MODULE.{self._variable} --worker-type process --graceful-signal TERM"


def _stop_flag() -> Any:
    """The consumer's, which Huey passes to no task and no hook. The worker that holds it is on the stack."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not Worker.loop.__code__:
        frame = frame.f_back
    return frame.f_locals["self"].stop_flag if frame else threading.Event()


class _Task(Task):
    def __repr__(self) -> str:
        return f"{self.args[0]}: {self.id}" if self.args else str(super().__repr__())


class _Stored(Adapter):
    def __init__(self, huey: Huey, task: Any) -> None:
        self._huey = huey
        self._task = task
        self._pid = os.getpid()
        self.name = huey.name

    def capabilities(self, queue: str) -> Capabilities:
        priority = bool(self._huey.storage.priority)
        return Capabilities(queue=queue == DEFAULT_QUEUE, priority=priority, timeout=TimeoutLevel.PYTHON, fixes=_FIXES)

    def send(self, envelopes: Sequence[Envelope]) -> None:
        with self._storage() as storage:
            for envelope in envelopes:
                eta = envelope.run_at and (envelope.run_at if self._huey.utc else envelope.run_at.astimezone())
                task = self._task.task_class(
                    (envelope.job, envelope.dumps()),
                    eta=eta and eta.replace(tzinfo=None),
                    # Huey runs the largest first, and the host's tasks have 0 unless they say otherwise.
                    priority=DEFAULT_PRIORITY - envelope.priority if storage.priority else None,
                )
                self._huey.enqueue(task)

    def park(self, parked: Parked) -> None:
        with self._storage() as storage:
            storage.put_data(f"{_FAILED}{time.time_ns():016x}-{parked.id}", parked.dumps())

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        with self._storage() as storage:
            ours = Counts(storage.queue_size(), storage.schedule_size(), None, len(self._failed()))
        return {queue: ours if queue == DEFAULT_QUEUE else Counts(0, 0, 0, 0) for queue in queues}

    def sweep_parked(self, visit: Callable[[Parked], bool]) -> None:
        for key, record in sorted(self._failed().items()):
            if visit(Parked.loads(bytes(record), DEFAULT_QUEUE)):
                with self._storage() as storage:
                    storage.delete_data(key)

    def risks(self, queues: Sequence[str]) -> list[str]:
        with self._storage() as storage:
            risks = durability_risks(storage.conn) if isinstance(storage, RedisStorage) else []
        if type(storage).reserve is BaseStorage.reserve:
            leased = f"Leased{type(storage).__name__.removesuffix('Storage')}Huey"
            mend = f"Use unijob_huey.{leased}." if hasattr(leasing, leased) else "Use a storage that acknowledges."
            risks.append(
                "Huey deletes a task as it hands it out, so the job is lost when its worker is killed, or its thread "
                f"is dropped at SIGTERM. {mend}"
            )
        return [*risks, "Parked jobs are kept among Huey's results, so flush_results() and flush() delete them."]

    def _failed(self) -> dict[str, bytes]:
        with self._storage() as storage:
            return {key: record for key, record in storage.result_items().items() if key.startswith(_FAILED)}

    @contextmanager
    def _storage(self) -> Iterator[Any]:
        storage = self._huey.storage
        if self._pid != os.getpid() and isinstance(storage, BaseSqlStorage):
            storage.close()  # what is written through an inherited connection is silently lost
        self._pid = os.getpid()
        redis = isinstance(storage, RedisStorage)
        url = url_for("huey", storage.conn) if redis else url_of("huey", "", None, None, self._huey.name)
        with url.translating(Exception):  # each storage has errors of its own
            yield storage
