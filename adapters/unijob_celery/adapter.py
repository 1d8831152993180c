"""Attaching to a host's Celery app."""

import mmap
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from celery import Celery, bootsteps, signals

from unijob.adapter import Adapter, AttachedAdapter, InlineAdapter, start_background
from unijob.errors import ConfigurationError
from unijob_celery.host import hosts_queues, queue_name
from unijob_celery.host_on_rabbitmq import HostOnRabbitMQ
from unijob_celery.host_on_redis import HostOnRedis
from unijob_celery.spawning import include_the_apps_modules
from unijob_celery.task import Tasks


class CeleryAdapter(AttachedAdapter):
    """Runs jobs on the host's app, by its stock `celery worker`. The host's other tasks are left as they are.

        unijob.configure(CeleryAdapter(app))

    With `adopt`, a job also takes the messages of the task that has its name, or one of its aliases.
    """

    def __init__(self, app: Celery, *, adopt: bool = False) -> None:
        if not isinstance(app, Celery):
            raise ConfigurationError(f"CeleryAdapter takes a Celery app, and was given a {type(app).__name__}.")
        self._app = app
        self.name = f"the Celery app {app.main or '__main__'!r}"
        self._eager = InlineAdapter(self.name, "It runs tasks in the caller; turn task_always_eager off.")
        adapter = self
        stopping = mmap.mmap(-1, 1)  # the pool's forked children share it
        tasks = Tasks(app, self, lambda: bool(stopping[0]))

        @signals.worker_shutting_down.connect(weak=False)  # type: ignore[untyped-decorator]
        def on_stop(**details: object) -> None:
            stopping[0] = 1
            if isinstance(behind := self.behind, HostOnRabbitMQ):  # in a thread, since this is a signal handler
                threading.Thread(target=behind.show_stopping, daemon=True).start()

        signals.worker_init.connect(lambda **details: include_the_apps_modules(app), weak=False)
        if adopt:  # both come after the worker has imported its modules
            signals.worker_init.connect(tasks.adopt, weak=False)
            signals.worker_process_init.connect(tasks.adopt, weak=False)

        class Background(bootsteps.StartStopStep):
            requires = ("celery.worker.components:Pool",)  # no thread of ours runs while the pool first forks
            background = None

            def start(self, controller: Any) -> None:
                self.background = start_background(adapter)

            def stop(self, controller: Any) -> None:
                if self.background:
                    self.background.close()

        app.steps["worker"].add(Background)

    @property
    def behind(self) -> Adapter:
        return self._eager if self._app.conf.task_always_eager else self._on_broker

    @cached_property
    def _on_broker(self) -> Adapter:
        connection = self._app.connection_for_write()
        kinds = {"redis": HostOnRedis, "amqp": HostOnRabbitMQ}
        if connection.transport.driver_type not in kinds:
            raise ConfigurationError(
                f"{self.name} uses {connection.transport_cls}, where unijob cannot keep delayed and failed jobs. "
                "Use Redis or RabbitMQ, or task_always_eager in tests."
            )
        adapter: Adapter = kinds[connection.transport.driver_type](self._app, connection)
        return adapter

    def worker_command(self, queues: Sequence[str]) -> str:
        theirs = [] if self._app.conf.task_always_eager else hosts_queues(self._app)
        ours = [queue_name(self._app, queue) for queue in queues if self.capabilities(queue).queue]
        return f"celery -A MODULE worker -Q {','.join(dict.fromkeys([*theirs, *ours]))}"
