"""Dramatiq's actors, middleware and worker in the bridge's terms."""

import io
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

import dramatiq
from dramatiq import Broker

import unijob
from unijob._fork import PerProcess
from unijob.adapter import Adapter, Bridge, Failure, HostTask, Stop, TaskMessage, TaskResult, TaskRun
from unijob_dramatiq.adapter import DramatiqAdapter
from unijob_dramatiq.bridging import running
from unijob_dramatiq.bridging.lifecycle import Lifecycle
from unijob_dramatiq.bridging.publishing import describe, publish_natively
from unijob_dramatiq.compat import confirming_copy
from unijob_dramatiq.native import ACTOR, message_in


class DramatiqBridge(Bridge):
    name = "dramatiq"
    grace = 600.0  # the default of --worker-shutdown-timeout

    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.application = f"The Dramatiq {type(broker).__name__} {getattr(broker, 'namespace', '')}".strip()
        self._lifecycle = Lifecycle(broker)
        self._native = PerProcess(lambda: confirming_copy(broker))

    def load(self) -> None:
        if "django_dramatiq.apps" not in sys.modules or self.broker is not dramatiq.get_broker():
            return
        command = import_module("django_dramatiq.management.commands.rundramatiq").Command(stdout=io.StringIO())
        for module in command.discover_tasks_modules():
            if module != "django_dramatiq.setup":  # Django is set up already
                import_module(module)

    def task_names(self) -> Iterable[str]:
        return [name for name in self.broker.actors if name != ACTOR]

    def task(self, name: str) -> HostTask | None:
        actor = self.broker.actors.get(name)
        if actor is None:
            return None
        changes = []
        if actor.priority:
            changes.append("Its priority orders its whole queue. Dramatiq ordered only what a worker had fetched.")
        priority = self.priority_for(-actor.priority)
        return HostTask(name=name, function=actor.fn, queue=actor.queue_name, priority=priority, changes=changes)

    def queues(self) -> Iterable[str]:
        return sorted(self.broker.get_declared_queues())

    def is_own(self, adapter: Adapter) -> bool:
        return isinstance(adapter, DramatiqAdapter) and adapter.app is self.broker

    def describe(self, content: bytes, queue: str) -> TaskMessage:
        return describe(self.broker, message_in(content))

    def send_natively(self, content: bytes, *, revived: bool) -> None:
        publish_natively(self._native.get(), _read(content, revived=revived))

    def arguments(self, content: bytes) -> tuple[Sequence[Any], dict[str, Any]]:
        message = message_in(content)
        return message.args, message.kwargs

    def run(self, content: bytes, run: TaskRun) -> TaskResult:
        self._lifecycle.boot_this_thread()
        message = _read(content, revived=run.revived)
        if not self._lifecycle.is_notified(message):
            return running.run(self.broker, running.as_delivered(message), run)
        job_run = unijob.current()
        with self._lifecycle.notifying(lambda: job_run.stopping):
            return running.run(self.broker, running.as_delivered(message), run)

    def tell(self, content: bytes, stop: Stop, error: Failure | None) -> None:
        try:
            message = message_in(content)
        except dramatiq.DramatiqError:  # no middleware can be shown a message that the encoder cannot read
            return
        running.tell(self.broker, running.as_delivered(message), stop, error)

    def notes(self) -> list[str]:
        notes = []
        old_server = _redis_of(self.broker)
        for middleware in self.broker.middleware:
            name = type(middleware).__name__
            backend = getattr(middleware, "backend", None) or getattr(middleware, "rate_limiter_backend", None)
            if old_server and _redis_of(backend) == old_server:
                notes.append(
                    f"The backend of Dramatiq's {name} is on the old broker's server, {old_server}. "
                    "Keep that up, or move it."
                )
            if middleware.forks:
                notes.append(f"Dramatiq's {name} forks a process of its own, which only Dramatiq's worker starts.")
        return notes + self.notes_on_priorities({name: -actor.priority for name, actor in self.broker.actors.items()})

    def around_tasks(self) -> AbstractContextManager[object]:
        return self._lifecycle.around_tasks()


def _read(content: bytes, *, revived: bool) -> Any:
    message = message_in(content)
    return running.begun_anew(message) if revived else message


def _redis_of(user: object) -> str | None:
    """Give the address of the Redis that a broker or a backend talks to, without the password."""
    pool = getattr(getattr(user, "client", None), "connection_pool", None)
    if pool is None:
        return None
    given = pool.connection_kwargs
    return str(given.get("path") or f"{given.get('host', 'localhost')}:{given.get('port', 6379)}")
