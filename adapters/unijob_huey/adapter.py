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
        self.app = huey
        self.adopts = adopt
        self.name = f"the Huey {huey.name!r}"
        self._variable = callers_name_for(huey) or "huey"
        self._immediate = InlineAdapter(
            self.name, "It runs tasks in the caller; turn its immediate mode off.", propagates=lambda: False
        )
        self._task = self._register_task()
        self._hosts = {type(huey.storage): _host_for(huey, self._task)}
        self._stopping = stop_flag_of(huey)
        self._serving = PerProcess(lambda: Serving([DEFAULT_QUEUE], 0))
        self._background = PerProcess(lambda: start_background(self, self._serving.get()))
        huey.post_execute(name="unijob")(self._forget_the_error)
        huey.on_startup(name="unijob.background")(self._start_a_worker)
        if adopt:
            adopt_tasks(huey, self._run_adopted)

    def _register_task(self) -> Any:
        def run(name: str, payload: str, task: Any) -> None:
            """The job's name is there only for Huey's logs."""
            self._run(payload, task)

        run.__module__ = "unijob"  # stored messages name the task unijob.run
        try:
            return self.app.task(task_base=_Task, context=True)(run)
        except ValueError:
            raise ConfigurationError(f"{self.name} has a HueyAdapter already; use that one.") from None

    def _run(self, payload: str, task: Any) -> None:
        holding = None if receipt_of(task) else self._stored.holding  # a leased class has its own record
        was_cut_off = False
        with holding.running(payload, DEFAULT_QUEUE) if holding else nullcontext(), reporting("huey"):
            try:
                deliver(self, payload, DEFAULT_QUEUE, crashes=_crashes_of(task), hold=True, stopping=self._stopping)
            except JobFailed as failed:
                was_cut_off = type(failed).__name__ == JobCrashed.__name__  # it is named like the job's error
                raise
        if was_cut_off:
            self._wait_for_the_second_signal()

    def _wait_for_the_second_signal(self) -> None:
        give_up = time.monotonic() + _SECOND_SIGNAL
        while time.monotonic() < give_up and not self._stopping():
            time.sleep(0.02)

    def _run_adopted(self, name: str, task: Any) -> object:
        task.retries = 0  # the job has rules of its own
        message = partial(self.app.serialize_task, task)
        return deliver_native(
            self, call_in(name, task), message, crashes=_crashes_of(task), hold=True, stopping=self._stopping
        )

    def _forget_the_error(self, task: Any, value: object, error: object) -> None:
        """Huey would keep a failed job's error among its results for ever."""
        if isinstance(error, JobFailed) and isinstance(task, _Task):
            self.app.delete(task.id)

    def _start_a_worker(self) -> None:
        """Huey calls this in each of a process's worker threads, and they share one background."""
        serving = self._serving.get()
        serving.slots = (serving.slots or 0) + 1
        self._background.get()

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


def _crashes_of(task: Any) -> int:
    receipt = receipt_of(task)
    return getattr(receipt, "crashes", 0)


def _host_for(huey: Huey, task: Any) -> HostOnAnyStorage:
    if isinstance(huey.storage, RedisStorage):
        from unijob_huey.host_on_redis import HostOnRedis

        return HostOnRedis(huey, task)
    if isinstance(huey.storage, SqliteStorage):
        return HostOnSqlite(huey, task)
    return HostOnAnyStorage(huey, task)


class _Task(Task):
    """Huey's log shows it under the name of its job."""

    def __repr__(self) -> str:
        return f"{self.args[0]}: {self.id}" if self.args else str(super().__repr__())
