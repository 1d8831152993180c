"""Huey's tasks, periodic tasks and consumer in the bridge's terms."""

import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from huey import Huey
from huey.storage import MemoryStorage

import unijob
from unijob.adapter import (
    DEFAULT_QUEUE,
    Adapter,
    Bridge,
    Failure,
    HostTask,
    NativeSchedule,
    Stop,
    TaskMessage,
    TaskResult,
    TaskRun,
)
from unijob_huey import compat, stored, translating
from unijob_huey.adapter import HueyAdapter
from unijob_huey.bridging import running
from unijob_huey.bridging.publishing import describe, publish_natively
from unijob_huey.native import TASK

log = logging.getLogger("unijob")


class HueyBridge(Bridge):
    name = "huey"

    def __init__(self, huey: Huey) -> None:
        self.huey = huey
        self.application = f"The Huey {huey.name!r}"
        self.grace = self._consumer_options().get("shutdown_timeout")
        self._in_thread = threading.local()

    def load(self) -> None:
        if self._is_djhueys():
            from huey.contrib.djhuey.management.commands.run_huey import autodiscover_modules

            autodiscover_modules("tasks")

    def task_names(self) -> Iterable[str]:
        return [name for name in compat.task_classes(self.huey) if name != TASK]

    def task(self, name: str) -> HostTask | None:
        cls = compat.task_class(self.huey, name)
        if cls is None:
            return None
        priority = self.priority_for(cls.default_priority or 0)
        return HostTask(name=name, function=compat.function_of(cls), priority=priority, at_most_once=True)

    def queues(self) -> Iterable[str]:
        return [DEFAULT_QUEUE]

    def is_own(self, adapter: Adapter) -> bool:
        return isinstance(adapter, HueyAdapter) and adapter.app is self.huey

    def describe(self, content: bytes, queue: str) -> TaskMessage:
        whole = stored.loads(content)
        message = self.huey.serializer.deserialize(whole.data)
        return describe(message.name, message, whole)

    def send_natively(self, content: bytes, *, revived: bool) -> None:
        publish_natively(self.huey, running.task_in(self.huey, stored.loads(content), revived=revived))

    def arguments(self, content: bytes) -> tuple[Sequence[Any], dict[str, Any]]:
        message = self.huey.serializer.deserialize(stored.loads(content).data)
        return message.args or (), message.kwargs or {}

    def run(self, content: bytes, run: TaskRun) -> TaskResult:
        if not unijob.current().inline:  # a test is not set up as a worker
            self._start_this_thread()
        return running.run(self.huey, stored.loads(content), run)

    def tell(self, content: bytes, stop: Stop, error: Failure | None) -> None:
        running.tell(self.huey, stored.loads(content), stop, error)

    def schedules(self) -> Iterable[NativeSchedule]:
        return translating.schedules(self.huey) if self._consumer_options().get("periodic", True) else ()

    def tick(self, task: str, id: str, at: datetime | None) -> TaskMessage | None:
        call = compat.task_class(self.huey, task)(id=id)
        if at and not call.validate_datetime(stored.naive(self.huey, at)):
            return None
        call.resolve_expires(self.huey.utc)
        compat.emit(self.huey, "enqueued", call)
        return describe(task, call, stored.of(self.huey, call, bytes(self.huey.serialize_task(call))))

    def why_no_retry(self, content: bytes) -> str | None:
        try:
            task = running.task_in(self.huey, stored.loads(content))
        except Exception:  # then no chord has heard of it
            return None
        if any(map(compat.is_in_a_chord, running.links_of(task))):
            return "its chord has counted it as failed, and would count it twice; send the whole chord again"
        return None

    def notes(self) -> list[str]:
        if self.huey.immediate:
            notes = ["Huey is in immediate mode, so its tasks run in their callers, and never reach the bridge."]
        elif isinstance(self.huey.storage, MemoryStorage):
            notes = ["Huey's storage is in memory, so no process sees another's results, locks or revocations."]
        else:
            notes = [
                f"Huey's results, locks, revocations and chords stay in its {type(self.huey.storage).__name__}, which "
                "each task reads as it starts. Keep that up, or give Huey another storage."
            ]
        classes = compat.task_classes(self.huey)
        return notes + self.notes_on_priorities({name: cls.default_priority or 0 for name, cls in classes.items()})

    def worker_defaults(self) -> dict[str, int]:
        options = self._consumer_options()
        given = {"concurrency": options.get("workers"), "max_jobs": options.get("max_tasks")}
        return {name: value for name, value in given.items() if value}

    @contextmanager
    def around_worker(self) -> Iterator[None]:
        options = self._consumer_options()
        if options.get("flush_locks") or options.get("extra_locks"):
            self.huey.flush_locks(*filter(None, (options.get("extra_locks") or "").split(",")))
        yield

    @contextmanager
    def around_tasks(self) -> Iterator[None]:
        hueys = logging.getLogger("huey")
        if not hueys.level and not log.isEnabledFor(logging.DEBUG):
            hueys.setLevel(logging.WARNING)  # a worker logs every task only with --verbose
        self._start_this_thread()
        try:
            yield
        finally:
            _call_hooks(compat.shutdown_hooks(self.huey))

    def _start_this_thread(self) -> None:
        """Huey calls its start-up hooks in each thread that runs tasks."""
        if not hasattr(self._in_thread, "started"):
            self._in_thread.started = True
            _call_hooks(compat.startup_hooks(self.huey))

    def _is_djhueys(self) -> bool:
        return getattr(sys.modules.get("huey.contrib.djhuey"), "HUEY", None) is self.huey

    def _consumer_options(self) -> dict[str, Any]:
        """Only a Django project has them in its settings. Any other gives them on the consumer's command line."""
        if not self._is_djhueys():
            return {}
        setting = getattr(sys.modules["huey.contrib.djhuey"].settings, "HUEY", None)
        return dict(setting.get("consumer", {})) if isinstance(setting, dict) else {}


def _call_hooks(hooks: dict[str, Callable[[], object]]) -> None:
    for name, hook in hooks.items():
        if name.partition(".")[0] == "unijob":  # the attached adapter's, for Huey's own consumer
            continue
        try:
            hook()
        except Exception:  # Huey's consumer goes on too
            log.exception("Huey's hook %s failed.", name)
