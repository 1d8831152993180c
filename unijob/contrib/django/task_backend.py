"""A `TASKS` backend that runs Django's tasks on whichever backend unijob is configured with."""

import sys
from dataclasses import dataclass, fields
from typing import Any

from django.apps import apps
from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.tasks import Task, TaskResultStatus, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.utils import timezone
from django.utils.module_loading import autodiscover_modules, import_string

from unijob._adapter.capabilities import Capabilities
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.enqueue import enqueue
from unijob._features.results import records
from unijob._hooks import context
from unijob._job import checks, options
from unijob._serialization.envelope import DEFAULT_QUEUE, Envelope, new_id
from unijob._serialization.parked import Failure
from unijob.contrib.django.task_jobs import CARRIED_AS, TaskJob, declared, our_priority, plain_json
from unijob.errors import ConfigurationError, InvalidOption, JobTimeout

_DEFAULTS = {"after_commit": False, "keep_result": 7 * 24 * 3600}
_STATUSES = {"waiting": "READY", "running": "RUNNING", "succeeded": "SUCCESSFUL"}


@dataclass(frozen=True, slots=True, kw_only=True)
class UnijobTask(Task):
    """From Django 6.1, `@task` takes these too."""

    timeout: Any = None
    retry: Any = None
    discard_on: Any = None
    limit: Any = None
    rate: Any = None
    expires: Any = None
    keep_result: Any = None
    after_commit: Any = None


_OPTIONS = [field.name for field in fields(UnijobTask) if field.name not in Task.__dataclass_fields__]


class UnijobBackend(BaseTaskBackend):
    """Each task is the job of its `module_path`, so `overrides` and hooks apply. OPTIONS are defaults for them all.

    TASKS = {"default": {"BACKEND": "unijob.contrib.django.task_backend.UnijobBackend"}}
    """

    task_class = UnijobTask
    supports_async_task = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        if not any(app.startswith("unijob.contrib.django") for app in django_settings.INSTALLED_APPS):
            raise ImproperlyConfigured('Add "unijob.contrib.django" to INSTALLED_APPS, or no worker finds the tasks.')
        self._options = {name.lower(): value for name, value in self.options.items()}
        try:
            checks.known(self._options, _OPTIONS, f"TASKS[{alias!r}]")
            options.read(self._options, f"TASKS[{alias!r}]")
            registry.name_queues(map(checks.queue, self.queues))
        except InvalidOption as error:
            raise ImproperlyConfigured(str(error)) from None

    @property
    def supports_defer(self) -> bool:
        return _capabilities().delay

    @property
    def supports_priority(self) -> bool:
        return _capabilities().priority

    @property
    def supports_get_result(self) -> bool:
        return bool((_DEFAULTS | self._options)["keep_result"] and settings().opened_store)

    def validate_task(self, task: Any) -> None:
        """Django calls it for each `@task`, so a worker knows a task without importing what a message names."""
        super().validate_task(task)
        self.declare(task)

    def declare(self, task: Any) -> TaskJob:
        known = declared().get(task.module_path)
        if known is None or known.task.func is not task.func:
            own = {name: getattr(task, name, None) for name in _OPTIONS}
            given = self._options | {name: value for name, value in own.items() if value is not None}
            wishes = [] if given.get("keep_result") else ["keep_result"]
            known = TaskJob(task, _DEFAULTS | given | {"optional": wishes}, self)
        return known

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        known, due = self.declare(task), task.run_after
        if known.backend.options != self.options:
            raise InvalidTask(
                f"{task.module_path} has the OPTIONS of the backend that it was declared on, and those of "
                f"{self.alias!r} differ. Declare it with @task(backend={self.alias!r})."
            )
        sender = known.job.using(  # what `using` has not changed is left to the host's overrides
            queue=None if task.queue_name == known.task.queue_name else task.queue_name,
            priority=None if task.priority == known.task.priority else our_priority(task.priority),
            wait_until=timezone.make_aware(due) if due and timezone.is_naive(due) else due,
        )
        prepared = sender.prepare(*plain_json(args), **plain_json(kwargs)).replace(id=new_id())
        envelope = context.with_value(prepared.envelope(), CARRIED_AS, [self.alias, task.priority])
        try:
            sent = enqueue(prepared.replace(context=envelope.context))
        except (Exception, JobTimeout):
            if ran := self._ran_inline(envelope.id):  # Django has a task's error in its result
                return ran
            raise
        status = TaskResultStatus.READY if sent else TaskResultStatus.FAILED
        return self._ran_inline(envelope.id) or known.result(sent or envelope, status)

    def get_result(self, result_id: str) -> Any:
        if not (store := settings().opened_store):
            raise NotImplementedError(f"Results need a store. {settings().why_no_store()}")
        record = records.read(store, str(result_id))
        if not (record and record.call and record.job in declared()):
            raise TaskResultDoesNotExist(result_id)
        known, errors = declared()[record.job], record.errors
        status, value = _STATUSES.get(record.state, "FAILED"), None
        if isinstance(record.value, Failure):  # it has returned a value that cannot be stored
            status, errors = "FAILED", [*errors, record.value]
        elif isinstance(record.value, str):
            value = known.job._declaration.codec.decode_result(record.value)
        return known.result(
            Envelope.loads(record.call),
            TaskResultStatus(status),
            errors,
            started_at=record.started_at,
            last_attempted_at=record.attempted_at,
            finished_at=record.changed_at if record.state in records.FINISHED else None,
            worker_ids=record.workers,
            value=value,
        )

    def _ran_inline(self, id: str) -> Any:
        """The task's result if it has run in the caller, or else None."""
        if settings().backends or not settings().adapter.in_caller:
            return None
        store = settings().opened_store
        return self.get_result(id) if store and records.read(store, id) else None


def _on_change(setting: str, **details: Any) -> None:
    """Under `override_settings`, tasks take the OPTIONS that are in force."""
    if setting != "TASKS":
        return
    for task in [each.task for each in declared().values()]:
        if task.backend not in task_backends.settings:
            continue
        backend = task.get_backend()
        if isinstance(backend, UnijobBackend):
            del declared()[task.module_path]
            backend.declare(task)


setting_changed.connect(_on_change)


def discover() -> None:
    """Load each app's `tasks.py`. Tasks of another backend are declared too, since `using` can send them here."""
    aliases = [
        name
        for name, given in task_backends.settings.items()
        if issubclass(import_string(given["BACKEND"]), UnijobBackend)
    ]
    if not aliases:
        return
    backends = [task_backends[alias] for alias in aliases]  # making each one checks its settings
    autodiscover_modules("tasks")
    for app in apps.get_app_configs():
        module = sys.modules.get(f"{app.name}.tasks")
        if module is None:
            continue
        for each in list(vars(module).values()):
            if issubclass(type(each), Task):  # isinstance would evaluate a lazy object
                backends[0].declare(each)


def _capabilities() -> Capabilities:
    try:
        if settings().chosen is None:  # tasks may be imported before unijob is configured
            return Capabilities(delay=False)
        return settings().adapter.capabilities(DEFAULT_QUEUE)
    except ConfigurationError:  # the system check reports it, and so does each enqueue
        return Capabilities()
