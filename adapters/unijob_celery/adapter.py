"""Attaching to a host's Celery app."""

import mmap
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from celery import Celery, bootsteps, signals

from unijob.adapter import (
    Adapter,
    AttachedAdapter,
    Envelope,
    InlineAdapter,
    NativeSchedule,
    NativeTask,
    Serving,
    require_version,
    start_background,
)
from unijob.errors import ConfigurationError
from unijob_celery import translating
from unijob_celery.host import hosts_queues, our_name, queue_name
from unijob_celery.publishing import Publisher
from unijob_celery.spawning import include_the_apps_modules, running_app
from unijob_celery.task import Tasks
from unijob_celery.transports import adapter_for

T = TypeVar("T")


class CeleryAdapter(AttachedAdapter):
    """Runs jobs on the host's app, by its stock `celery worker`. The host's other tasks are left as they are.

        unijob.configure(CeleryAdapter(app))

    With `adopt`, a job also takes the messages of the task that has its name, or one of its aliases.
    """

    def __init__(self, app: Celery, *, adopt: bool = False) -> None:
        if not isinstance(app, Celery):
            raise ConfigurationError(f"CeleryAdapter takes a Celery app, and was given a {type(app).__name__}.")
        require_version("CeleryAdapter", celery="5.3")
        self.app, self.adopts = app, adopt
        self.name = f"the Celery app {app.main or '__main__'!r}"
        self._eager = InlineAdapter(self.name, "It runs tasks in the caller; turn task_always_eager off.")
        self._in_worker = False
        if "tenant_schemas_celery.task" in sys.modules:
            from unijob.contrib.django import tenants

            tenants.install()  # its header alone would not make two tenants' calls different work
        adapter = self
        stopping = mmap.mmap(-1, 1)  # the pool's forked children share it
        tasks = Tasks(app, self, lambda: bool(stopping[0]))

        @signals.worker_shutting_down.connect(weak=False)  # type: ignore[untyped-decorator]
        def on_stop(**details: object) -> None:
            stopping[0] = 1
            with suppress(ConfigurationError):  # its transport is refused, and it has run only the host's tasks
                if show_stopping := getattr(self.behind, "show_stopping", None):
                    threading.Thread(target=show_stopping, daemon=True).start()  # since this is a signal handler

        def note_worker(sender: Any, signal: object, **details: object) -> None:
            if running_app(app) is not app or getattr(sender, "app", None) is app:
                self._in_worker = signal is not signals.worker_shutdown

        for each in (signals.worker_init, signals.worker_process_init, signals.worker_shutdown):
            each.connect(note_worker, weak=False)
        signals.worker_init.connect(lambda **details: include_the_apps_modules(app), weak=False)
        if adopt:  # both come after the worker has imported its modules
            signals.worker_init.connect(tasks.adopt, weak=False)
            signals.worker_process_init.connect(tasks.adopt, weak=False)

        class Background(bootsteps.StartStopStep):
            requires = ("celery.worker.components:Pool",)  # no thread of ours runs while the pool first forks
            background = None

            def start(self, controller: Any) -> None:
                queues = [our_name(app, name) for name in app.amqp.queues.consume_from]
                slots = 1 if controller.pool_cls.__module__.endswith(".solo") else controller.concurrency
                self.background = start_background(adapter, Serving(queues, slots))

            def stop(self, controller: Any) -> None:
                if self.background:
                    self.background.close()

        app.steps["worker"].add(Background)

    @property
    def behind(self) -> Adapter:
        """A worker is never eager: the jobs that it is given need their retries and their failed set."""
        return self._eager if not self._in_worker and self.app.conf.task_always_eager else self._on_broker

    @cached_property
    def _on_broker(self) -> Adapter:
        return adapter_for(self.app)

    @cached_property
    def _publisher(self) -> Publisher:
        return Publisher(self.app)

    def around_call(self, envelope: Envelope, accept: Callable[[Envelope], T]) -> T:
        behind = self.behind
        if behind.in_caller:
            return accept(envelope)
        return self._publisher.around_call(envelope, lambda with_headers: behind.around_call(with_headers, accept))

    def send(self, envelopes: Sequence[Envelope]) -> None:
        behind = self.behind
        behind.send(envelopes)
        if not behind.in_caller:
            self._publisher.tell_monitors(envelopes)

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        behind = self.behind
        behind.resend(envelopes, front=front)
        if not behind.in_caller:
            self._publisher.tell_monitors(envelopes)

    def native_tasks(self) -> list[NativeTask]:
        return translating.tasks(self.app)

    def native_schedules(self) -> list[NativeSchedule]:
        return translating.schedules(self.app)

    def worker_command(self, queues: Sequence[str]) -> str:
        theirs = [] if self.app.conf.task_always_eager else hosts_queues(self.app)
        ours = [queue_name(self.app, queue) for queue in queues if self.capabilities(queue).queue]
        return f"celery -A MODULE worker -Q {','.join(dict.fromkeys([*theirs, *ours]))}"
