"""A host's Huey tasks, in unijob's terms."""

import inspect
import os
from datetime import timedelta
from typing import Any

from huey import Huey

from unijob import Retry
from unijob.adapter import DEFAULT_PRIORITY, Backoff, NativeSchedule, NativeTask
from unijob_huey.compat import crontab_of, function_of, task_classes
from unijob_huey.native import TASK


def tasks(huey: Huey) -> list[NativeTask]:
    return [_task(name, cls) for name, cls in sorted(task_classes(huey).items()) if name != TASK]


def _task(name: str, cls: Any) -> NativeTask:
    found = NativeTask(name=name, function=inspect.unwrap(function_of(cls)), attribute="func")
    if cls.default_priority:
        found.set("priority", min(max(DEFAULT_PRIORITY - round(cls.default_priority), 0), 9), None)
    if timeout := getattr(cls, "default_timeout", None):
        found.set("timeout", timeout, "timeout")
    if cls.default_retries:
        wait, factor = cls.default_retry_delay, getattr(cls, "default_retry_backoff", 0)
        rule = Retry(attempts=cls.default_retries + 1, wait=Backoff(wait, factor=factor) if wait and factor else wait)
        found.set("retry", rule, "retries")
    if isinstance(cls.default_expires, int | float | timedelta) and cls.default_expires:
        found.set("expires", cls.default_expires, "expires")
        found.notes.append("It now expires that long after it is due, and not after it was sent.")
    if getattr(cls, "context", False):
        found.notes.append("It is no longer given task=; use unijob.current().")
    found.notes.append("Calling the job runs it in the caller; enqueue it with .enqueue(...).")
    return found


def schedules(huey: Huey) -> list[NativeSchedule]:
    zone = "UTC" if huey.utc else os.environ.get("TZ")  # Django sets that
    return [
        NativeSchedule(name=name, task=name, times=crontab_of(cls), timezone=zone)
        for name, cls in sorted(task_classes(huey).items())
        if hasattr(cls, "validate_datetime")
    ]
