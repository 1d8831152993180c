"""`django+tasks://`: unijob's jobs on the host's own `TASKS` backend."""

import logging
import threading
from collections.abc import Sequence
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import connections, router
from django.tasks import DEFAULT_TASK_BACKEND_ALIAS, Task, task_backends
from django.tasks.backends.immediate import ImmediateBackend
from django.tasks.exceptions import InvalidTask

from unijob.adapter import (
    DEFAULT_PRIORITY,
    DEFAULT_QUEUE,
    Adapter,
    BackendURL,
    Capabilities,
    Envelope,
    InlineAdapter,
    JobFailed,
    Parked,
    TimeoutLevel,
    deliver,
    log_failure,
)
from unijob.contrib.django.compat import in_a_real_transaction
from unijob.contrib.django.task_backend import UnijobBackend
from unijob.contrib.django.task_jobs import local_time
from unijob.errors import ConfigurationError, UnsupportedOption, suggestion

log = logging.getLogger("unijob")

_delivery = threading.local()


def from_url(url: BackendURL, prefix: str | None) -> "DjangoTasksAdapter":
    if prefix:
        raise ConfigurationError("django+tasks:// has the host's queue names, so it takes no queue_prefix.")
    return DjangoTasksAdapter(url.location.strip("/") or DEFAULT_TASK_BACKEND_ALIAS)


class DjangoTasksAdapter(Adapter):
    """Runs jobs as Django tasks, by the worker of that `TASKS` backend. A parked job is a failed task.

    UNIJOB = {"backend": "django+tasks://default"}
    """

    batch_size = 1  # Django has no bulk

    def __init__(self, alias: str = DEFAULT_TASK_BACKEND_ALIAS) -> None:
        self._alias = alias
        self.name = f"TASKS[{alias!r}]"
        self._inline = InlineAdapter(
            self.name, "ImmediateBackend runs tasks in the caller; use one with a worker.", propagates=lambda: False
        )

    @property
    def in_caller(self) -> bool:  # type: ignore[override]
        return isinstance(self._backend, ImmediateBackend)

    in_process = in_caller

    def capabilities(self, queue: str) -> Capabilities:
        if self.in_caller:
            return self._inline.capabilities(queue)
        backend = self._backend
        no_delay = "Use a backend that has supports_defer."
        return Capabilities(
            queue=not backend.queues or queue in backend.queues,
            usual_worker_reads=queue == DEFAULT_QUEUE or queue in backend.queues,
            priority=backend.supports_priority,
            delay=backend.supports_defer,
            retry=backend.supports_defer,
            timeout=TimeoutLevel.PYTHON,
            fixes={
                "queue": f"Add {queue!r} to its QUEUES.",
                "priority": "Use a backend that has supports_priority.",
                "delay": no_delay,
                "retry": no_delay,
            },
        )

    def send(self, envelopes: Sequence[Envelope]) -> None:
        if self.in_caller:
            self._inline.send(envelopes)
            return
        backend = self._backend
        for envelope in envelopes:
            if _shares_an_open_transaction(backend):
                raise UnsupportedOption(
                    f"{envelope.job}: {self.name} cannot honour after_commit=False inside atomic(): it keeps tasks in "
                    "that database, so a rollback would take the job. Enqueue it outside, or leave after_commit on."
                )
            try:
                task = backend.task_class(
                    func=run.func,
                    backend=self._alias,
                    queue_name=envelope.queue,
                    priority=(DEFAULT_PRIORITY - envelope.priority) * 20,
                    run_after=local_time(envelope.run_at) if backend.supports_defer else None,
                    takes_context=False,
                )
            except InvalidTask as error:
                raise UnsupportedOption(f"{envelope.job}: {self.name} refuses it. {error} See its QUEUES.") from None
            with BackendURL(f"django+tasks:///{self._alias}").translating(Exception):  # each has errors of its own
                task.enqueue(envelope.job, envelope.dumps(), self._alias)

    def park(self, parked: Parked) -> None:
        _delivery.parked = True

    def worker_command(self, queues: Sequence[str]) -> str:
        return f"that backend's own command, such as manage.py db_worker --queue-name {','.join(queues)}"

    def risks(self, queues: Sequence[str]) -> list[str]:
        return [
            "Django's task API does not promise that a killed worker's task runs again. Look that up for this backend."
        ]

    @property
    def _backend(self) -> Any:
        if self._alias not in settings.TASKS:
            raise ConfigurationError(f"TASKS has no backend {self._alias!r}.{suggestion(self._alias, settings.TASKS)}")
        backend = task_backends[self._alias]
        if isinstance(backend, UnijobBackend):
            raise ConfigurationError(f"{self.name} hands its tasks to unijob, so give unijob a broker's URL.")
        return backend


def _shares_an_open_transaction(backend: Any) -> bool:
    """Django has no flag for a backend that is in the database. One that is comes in an app with tables."""
    homes = filter(None, (apps.get_containing_app_config(each.__module__) for each in type(backend).__mro__))
    tables = [model for app in homes for model in app.get_models() if model._meta.managed]
    return any(in_a_real_transaction(connections[router.db_for_write(model)]) for model in tables)


class _Unchecked(Task):
    """The host's default backend and queue need not be the ones in use."""

    def __post_init__(self) -> None:
        pass


def _as_task(function: Any) -> Any:
    where = {"backend": DEFAULT_TASK_BACKEND_ALIAS, "queue_name": DEFAULT_QUEUE}
    return _Unchecked(func=function, priority=0, run_after=None, takes_context=False, **where)


@_as_task
def run(name: str, payload: str, alias: str) -> None:
    """The host's worker calls this task. The job's name is there for its admin pages."""
    _delivery.parked = False
    try:
        deliver(DjangoTasksAdapter(alias), payload, DEFAULT_QUEUE, hold=True)
    except JobFailed as failed:
        if _delivery.parked:
            raise
        log_failure(failed)  # its retry is another task
