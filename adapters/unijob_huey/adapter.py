"""Attaching to a host's Huey. Jobs go through its own queue, whichever storage that is."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from huey import Huey
from huey.api import Task
from huey.storage import RedisStorage, SqliteStorage

from unijob._fork import PerProcess
from unijob.adapter import (
    DEFAULT_QUEUE,
    Adapter,
    AttachedAdapter,
    InlineAdapter,
    JobFailed,
    NativeSchedule,
    NativeTask,
    Serving,
    callers_name_for,
    deliver,
    deliver_native,
    reporting,
    require_version,
    start_background,
)
from unijob.errors import ConfigurationError, JobCrashed
from unijob_huey import translating
from unijob_huey.compat import GRACEFUL_AT_SIGTERM, receipt_of, stop_flag_of
from unijob_huey.host import HostOnAnyStorage
from unijob_huey.host_on_sqlite import HostOnSqlite
from unijob_huey.native import adopt_tasks, call_in

# After a signal to all processes, the consumer sends its workers another. A task that one is just taking would be lost.
_SECOND_SIGNAL = 2.0


class HueyAdapter(AttachedAdapter):
    """Runs jobs on the host's Huey, by the stock `huey_consumer`. The host's other tasks are left as they are.

        unijob.configure(HueyAdapter(huey))

    With `adopt`, a job also takes the messages of the task that has its name, or one of its aliases.
    """

    def __init__(self, huey: Huey, *, adopt: bool = False) -> None:
        if not isinstance(huey, Huey):
            raise ConfigurationError(f"HueyAdapter takes a Huey, and was given a {type(huey).__name__}.")
        require_version("HueyAdapter", huey="2.5")
        self.app, self.adopts = huey, adopt
        self._variable = callers_name_for(huey) or "huey"
        self.name = f"the Huey {huey.name!r}"
        self._immediate = InlineAdapter(self.name, "It runs tasks in the caller; turn its immediate mode off.")

        stopping = stop_flag_of(huey)

        def circumstances(task: Any) -> dict[str, Any]:
            return {"crashes": getattr(receipt_of(task), "crashes", 0), "hold": True, "stopping": stopping}

        def run(name: str, payload: str, task: Any) -> None:
            holding = None if receipt_of(task) else self._stored.holding  # a leased class has its own record
            until = 0.0
            with holding.running(payload, DEFAULT_QUEUE) if holding else nullcontext(), reporting("huey"):
                try:
                    deliver(self, payload, DEFAULT_QUEUE, **circumstances(task))
                except JobFailed as failed:
                    if type(failed).__name__ == JobCrashed.__name__:
                        until = time.monotonic() + _SECOND_SIGNAL
                    raise
            while time.monotonic() < until and not stopping():
                time.sleep(0.02)

        def run_adopted(name: str, task: Any) -> object:
            task.retries = 0  # the job has rules of its own
            message = partial(huey.serialize_task, task)
            return deliver_native(self, call_in(name, task), message, **circumstances(task))

        run.__module__ = "unijob"  # stored messages name the task unijob.run
        try:
            self._task = huey.task(task_base=_Task, context=True)(run)
        except ValueError:
            raise ConfigurationError(f"{self.name} has a HueyAdapter already; use that one.") from None
        self._hosts = {type(huey.storage): _host_for(huey, self._task)}

        @huey.post_execute(name="unijob")  # type: ignore[untyped-decorator]
        def forget_the_error(task: Any, value: Any, error: Any) -> None:
            if isinstance(error, JobFailed) and isinstance(task, _Task):  # Huey would keep it for ever
                huey.delete(task.id)

        serving = PerProcess(lambda: Serving([DEFAULT_QUEUE], 0))
        background = PerProcess(lambda: start_background(self, serving.get()))

        @huey.on_startup(name="unijob.background")  # type: ignore[untyped-decorator]
        def count_the_worker() -> None:
            serving.get().slots = (serving.get().slots or 0) + 1
            background.get()

        if adopt:
            adopt_tasks(huey, run_adopted)

    @property
    def behind(self) -> Adapter:
        return self._immediate if self.app.immediate else self._stored

    @property
    def _stored(self) -> HostOnAnyStorage:
        """Huey replaces its storage when its immediate mode is turned on or off."""
        kind = type(self.app.storage)
        if kind not in self._hosts:
            self._hosts[kind] = _host_for(self.app, self._task)
        return self._hosts[kind]

    def native_tasks(self) -> list[NativeTask]:
        return translating.tasks(self.app)

    def native_schedules(self) -> list[NativeSchedule]:
        return translating.schedules(self.app)

    def worker_command(self, queues: Sequence[str]) -> str:
        return " ".join([f"huey_consumer MODULE.{self._variable} --worker-type process", *GRACEFUL_AT_SIGTERM])


def _host_for(huey: Huey, task: Any) -> HostOnAnyStorage:
    if isinstance(huey.storage, RedisStorage):
        from unijob_huey.host_on_redis import HostOnRedis

        return HostOnRedis(huey, task)
    if isinstance(huey.storage, SqliteStorage):
        return HostOnSqlite(huey, task)
    return HostOnAnyStorage(huey, task)


class _Task(Task):
    def __repr__(self) -> str:
        return f"{self.args[0]}: {self.id}" if self.args else str(super().__repr__())
