"""A Django task as a unijob job, and a job's state as Django's `TaskResult`."""

import dataclasses
import functools
import inspect
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.conf import settings
from django.tasks import TaskContext, TaskResult, TaskResultStatus, signals
from django.tasks.base import TaskError
from django.utils import timezone
from django.utils.json import normalize_json

from unijob import _clock
from unijob._decorator import Job, job
from unijob._execute.rules import kept_value
from unijob._features.base import worker_name
from unijob._hooks import context
from unijob._job.run import Run, current
from unijob._runtime import runtime
from unijob._serialization.annotated import signature_of
from unijob._serialization.envelope import DEFAULT_PRIORITY, Envelope
from unijob._serialization.parked import Failure
from unijob.contrib.django.compat import set_return_value

CARRIED_AS = "django.tasks"
"""Among the carried values: the backend's alias, and the priority as Django has it."""


class _Declared:
    def __init__(self) -> None:
        self.by_path: dict[str, TaskJob] = {}


def declared() -> "dict[str, TaskJob]":
    return runtime[_Declared].by_path


def our_priority(theirs: int) -> int:
    """100 is 0, 0 is 5 and -100 is 9. Only 0 is 5, so that any other passes it or falls behind it."""
    if theirs > 0:
        return DEFAULT_PRIORITY - math.ceil(theirs / 20)
    return DEFAULT_PRIORITY + math.ceil(-theirs / 25)


class TaskJob:
    def __init__(self, task: Any, options: dict[str, Any], backend: Any) -> None:
        self.task = task
        self.backend = backend
        self._sender = type(backend)
        self.job: Job[..., Any] = job(
            self._function(),
            name=task.module_path,
            queue=task.queue_name,
            priority=our_priority(task.priority),
            **options,
        )
        self.job._declaration.keeps_call = True
        declared()[task.module_path] = self
        self.job.after_enqueue(_enqueued)
        self.job.on_failure(_failed)

    def result(self, envelope: Envelope, status: Any, errors: Sequence[Failure] = (), **known: Any) -> Any:
        alias, priority = context.stored(envelope).get(CARRIED_AS) or (self.task.backend, self.task.priority)
        task = _variant(
            self.task,
            backend=alias,
            priority=priority,
            queue_name=envelope.queue,
            run_after=local_time(envelope.run_at),
        )
        args, kwargs = self.job._declaration.codec.decode(envelope.arguments)
        times = {name: local_time(known.get(name)) for name in ("started_at", "last_attempted_at", "finished_at")}
        result = TaskResult(
            task=task,
            id=envelope.id,
            status=status,
            enqueued_at=local_time(envelope.enqueued_at),
            args=args,
            kwargs=kwargs,
            backend=alias,
            errors=[
                TaskError(exception_class_path=each.path, traceback=each.traceback or str(each)) for each in errors
            ],
            worker_ids=known.get("worker_ids", []),
            **times,
        )
        set_return_value(result, known.get("value"))
        return result

    def _function(self) -> Any:
        """Wrap the task's function so that it sends Django's signals, and has no context among its arguments."""
        function = self.task.func

        def run(*args: Any, **kwargs: Any) -> Any:
            started = self._started()
            signals.task_started.send_robust(self._sender, task_result=started)
            value = _as_django_would(function(*self._context(started), *args, **kwargs))
            signals.task_finished.send_robust(self._sender, task_result=self._returned(started, value))
            return value

        async def arun(*args: Any, **kwargs: Any) -> Any:
            started = self._started()
            await signals.task_started.asend_robust(self._sender, task_result=started)
            value = _as_django_would(await function(*self._context(started), *args, **kwargs))
            await signals.task_finished.asend_robust(self._sender, task_result=self._returned(started, value))
            return value

        wrapper: Any = functools.wraps(function)(arun if inspect.iscoroutinefunction(function) else run)
        signature = signature_of(function)[0]
        parameters = list(signature.parameters.values())
        if self.task.takes_context:
            parameters = parameters[1:]
        wrapper.__signature__ = signature.replace(parameters=parameters)
        return wrapper

    def _context(self, started: Any) -> list[Any]:
        return [TaskContext(task_result=started)] if self.task.takes_context else []

    def _started(self) -> Any:
        return self._of_run(current(), TaskResultStatus.RUNNING, started_at=_clock.now())

    def _returned(self, started: Any, value: object) -> Any:
        times = {"started_at": started.started_at, "finished_at": _clock.now()}
        kept = kept_value(self.job._declaration, value)
        if isinstance(kept, Failure):
            return self._of_run(current(), TaskResultStatus.FAILED, errors=[kept], **times)
        return self._of_run(current(), TaskResultStatus.SUCCESSFUL, value=value, **times)

    def enqueued(self, envelope: Envelope) -> None:
        signals.task_enqueued.send(self._sender, task_result=self.result(envelope, TaskResultStatus.READY))

    def failed(self, run: Run, error: BaseException) -> None:
        result = self._of_run(run, TaskResultStatus.FAILED, errors=[Failure.of(error)], finished_at=_clock.now())
        frames = error.__traceback__
        try:
            raise error
        except BaseException:  # Django's own receiver logs the exception that is being handled
            error.__traceback__ = frames
            signals.task_finished.send_robust(self._sender, task_result=result)

    def _of_run(self, run: Run, status: Any, **known: Any) -> Any:
        known |= {"last_attempted_at": known.get("started_at"), "worker_ids": [worker_name()] * run.attempt}
        return self.result(run.envelope, status, **known)


def _enqueued(envelope: Envelope) -> None:
    declared()[envelope.job].enqueued(envelope)


def _failed(run: Run, error: BaseException) -> None:
    declared()[run.name].failed(run, error)


def _variant(task: Any, **changes: object) -> Any:
    """Do what `using` does, without its checks: this call has passed them, perhaps under other settings."""
    variant = object.__new__(type(task))
    for field in dataclasses.fields(task):
        object.__setattr__(variant, field.name, changes.get(field.name, getattr(task, field.name)))
    return variant


def plain_json(value: object) -> Any:
    """Give the value as a backend that stores JSON would. Django lets subclasses through, such as its choices."""
    return json.loads(json.dumps(normalize_json(value)))


def _as_django_would(value: object) -> object:
    """A value that is not JSON is no reason to run a finished task again."""
    with suppress(TypeError, ValueError):
        return plain_json(value)
    return value


def local_time(moment: datetime | None) -> datetime | None:
    """The moment is made naive where the project has USE_TZ off."""
    if moment is None or settings.USE_TZ or timezone.is_naive(moment):
        return moment
    naive: datetime = timezone.make_naive(moment, timezone.get_default_timezone())
    return naive
