"""Attaching to a host's Celery app."""

import mmap
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from billiard import current_process
from celery import Celery, bootsteps, signals
from celery.exceptions import Reject

from unijob.adapter import DEFAULT_QUEUE, Adapter, InlineAdapter, JobFailed, deliver
from unijob.errors import ConfigurationError
from unijob_brokers.attached import AttachedAdapter, Mover, surviving_sigterm
from unijob_celery.host import HostOnRabbitMQ, HostOnRedis, queue_name
from unijob_celery.message import TASK

# Set last of all, since a host's `task_annotations` would override a decorator's options.
_FLAGS = {
    "acks_late": True,
    "acks_on_failure": True,
    "acks_on_timeout": True,
    "reject_on_worker_lost": True,
    "retry_on_worker_lost": False,
    "ignore_result": True,
    "store_errors_even_if_ignored": False,
    "rate_limit": None,
    "time_limit": None,
    "soft_time_limit": None,
    "Request": "unijob_celery.request:Request",
}


class CeleryAdapter(AttachedAdapter):
    """Runs jobs on the host's app, by its stock `celery worker`. The host's other tasks are left as they are.

    unijob.configure(CeleryAdapter(app))
    """

    def __init__(self, app: Celery) -> None:
        if not isinstance(app, Celery):
            raise ConfigurationError(f"CeleryAdapter takes a Celery app, and was given a {type(app).__name__}.")
        self._app = app
        self.name = f"the Celery app {app.main or '__main__'!r}"
        self._eager = InlineAdapter(self.name, "It runs tasks in the caller; turn task_always_eager off.")
        adapter = self
        stopping = mmap.mmap(-1, 1)  # the pool's forked children share it

        @signals.worker_shutting_down.connect(weak=False)  # type: ignore[untyped-decorator]
        def tell_the_jobs(**details: object) -> None:
            stopping[0] = 1

        class Base(app.Task):
            unijob_adapter = adapter
            autoretry_for = ()  # a host's base class may have set it

            @classmethod
            def on_bound(cls, app: Celery) -> None:
                for name, value in _FLAGS.items():
                    setattr(cls, name, value)

        @app.task(name=TASK, base=Base, bind=True, shared=False)  # type: ignore[untyped-decorator]
        def run(task: Any, payload: str) -> None:
            try:
                with surviving_sigterm(in_a_child=current_process().name != "MainProcess") as signalled:
                    deliver(adapter, payload, DEFAULT_QUEUE, stopping=lambda: bool(stopping[0]) or signalled())
            except JobFailed:
                raise
            except Exception as error:
                raise Reject(error, requeue=True) from error

        class MoveDueJobs(bootsteps.StartStopStep):
            requires = ("celery.worker.components:Pool",)  # no thread of ours runs while the pool first forks
            mover = None

            def start(self, controller: Any) -> None:
                self.mover = Mover(adapter)

            def stop(self, controller: Any) -> None:
                if self.mover:
                    self.mover.stop()

        app.steps["worker"].add(MoveDueJobs)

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
        theirs = [] if self._app.conf.task_always_eager else list(self._app.amqp.queues)
        routes = self._app.conf.task_routes
        targets = routes.values() if isinstance(routes, Mapping) else ()  # a router function cannot be asked for all
        routed = [each.get("queue") if isinstance(each, Mapping) else each for each in targets]
        theirs += [each for each in routed if isinstance(each, str)]
        ours = [queue_name(self._app, queue) for queue in queues if self.capabilities(queue).queue]
        return f"celery -A MODULE worker -Q {','.join(dict.fromkeys([*theirs, *ours]))}"
