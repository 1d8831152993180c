"""Attaching to a host's Celery app."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

from celery import Celery

from unijob.adapter import (
    Adapter,
    AttachedAdapter,
    Envelope,
    InlineAdapter,
    NativeSchedule,
    NativeTask,
    require_version,
)
from unijob.errors import ConfigurationError
from unijob_celery import translating
from unijob_celery.host import hosts_queues, queue_name
from unijob_celery.publishing import Publisher
from unijob_celery.transports import adapter_for
from unijob_celery.worker import HostsWorker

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
        self.app = app
        self.adopts = adopt
        self.name = f"the Celery app {app.main or '__main__'!r}"
        self._eager = InlineAdapter(
            self.name,
            "It runs tasks in the caller; turn task_always_eager off.",
            skips_delays=True,
            propagates=lambda: bool(app.conf.task_eager_propagates),
        )
        self._worker = HostsWorker(app, self, adopt=adopt)
        if "tenant_schemas_celery.task" in sys.modules:
            from unijob.contrib.django import tenants

            tenants.install()  # its header alone would not make two tenants' calls different work

    @property
    def behind(self) -> Adapter:
        """A worker is never eager: the jobs that it is given need their retries and their failed set."""
        if not self._worker.is_this_process and self.app.conf.task_always_eager:
            return self._eager
        return self._on_broker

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
        names = ",".join(dict.fromkeys([*theirs, *ours]))
        return f"celery -A MODULE worker -Q {names}"
