"""A host's Huey tasks, in unijob's terms."""

import os
from datetime import timedelta
from typing import Any

from huey import Huey, signals
from huey.api import Task

from unijob import Retry
from unijob.adapter import DEFAULT_PRIORITY, Backoff, NativeSchedule, NativeTask
from unijob_huey.compat import crontab_of, function_of, handlers_of, task_classes
from unijob_huey.native import TASK

# Any other handler is taken over by around_perform.
_HOOKS = {signals.SIGNAL_ERROR: "on_failure", "enqueued": "after_enqueue"}


def tasks(huey: Huey) -> list[NativeTask]:
    return [_task(huey, name, cls) for name, cls in sorted(task_classes(huey).items()) if name != TASK]


def _task(huey: Huey, name: str, cls: Any) -> NativeTask:
    found = NativeTask(name=name, function=function_of(cls), attribute="func")
    _add_options(cls, found)
    _add_behaviours(huey, cls, found)
    return found


def _add_options(cls: Any, found: NativeTask) -> None:
    if cls.default_priority:
        found.set("priority", min(max(DEFAULT_PRIORITY - round(cls.default_priority), 0), 9), None)
    timeout = getattr(cls, "default_timeout", None)
    if timeout:
        found.set("timeout", timeout, "timeout")
    if cls.default_retries:
        wait = cls.default_retry_delay
        factor = getattr(cls, "default_retry_backoff", 0)
        if wait and factor:
            wait = Backoff(wait, factor=factor)
        found.set("retry", Retry(attempts=cls.default_retries + 1, wait=wait), "retries")
    if isinstance(cls.default_expires, int | float | timedelta) and cls.default_expires:
        found.set("expires", cls.default_expires, "expires")
        found.notes.append("Its expires now counts from when it is due, and no longer covers retries.")
    found.notes.append("Calling the job runs it in the caller; enqueue it with .enqueue(...).")


def _add_behaviours(huey: Huey, cls: Any, found: NativeTask) -> None:
    if getattr(cls, "context", False):
        found.relies_on("it has context=True", "function")
    if found.uses("RetryTask"):
        found.relies_on("it raises RetryTask", "function", "retry")
    if found.uses("CancelExecution"):
        found.relies_on("it raises CancelExecution", "function")
    for base in cls.__mro__[1:]:
        has_methods = any(map(callable, vars(base).values()))
        if issubclass(base, Task) and not base.__module__.startswith("huey.") and has_methods:
            found.relies_on(f"it has the base class {base.__module__}.{base.__qualname__}", "around_perform")
    for event, handler in handlers_of(huey):
        found.relies_on_handler(handler, f"{event!r} signal", _HOOKS.get(event, "around_perform"), shared=True)


def schedules(huey: Huey) -> list[NativeSchedule]:
    zone = "UTC" if huey.utc else os.environ.get("TZ")  # Django sets that
    return [
        NativeSchedule(name=name, task=name, times=crontab_of(cls), timezone=zone)
        for name, cls in sorted(task_classes(huey).items())
        if hasattr(cls, "validate_datetime")
    ]
