"""The private names of Django, asgiref and Celery that the integration uses."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from asgiref.sync import AsyncToSync, SyncToAsync
from django.apps import apps
from django.core.management import get_commands


def when_set_up(call: Callable[[], None]) -> None:
    """Call this at the end of `django.setup()`, or now if that is past. Django sends no signal, but sets an event."""
    if apps.ready:
        call()
        return
    set_event = apps.ready_event.set

    def call_and_set() -> None:
        vars(apps.ready_event).pop("set", None)
        set_event()
        call()

    apps.ready_event.set = call_and_set


def add_command(name: str, package: str) -> None:
    """Django finds commands only in installed apps, and keeps what it has found in one dict."""
    get_commands().setdefault(name, package)


def celery_apps() -> list[Any]:
    """List the Celery apps of this process, without the stand-in that Celery makes for a program that has none."""
    state = sys.modules.get("celery._state")
    if state is None:
        return []
    return [app for app in list(state._get_active_apps()) if app.main != "default" or app.set_as_current]


def in_a_real_transaction(connection: Any) -> bool:
    """A TestCase's own transaction never commits, and doesn't count.

    Nor does a block inside it that has no savepoint, such as that of `delete()`: it has no commit or rollback either.
    """
    blocks = connection.atomic_blocks
    if any(block._from_testcase for block in blocks):
        return any(block.savepoint and not block._from_testcase for block in blocks)
    return bool(connection.in_atomic_block and blocks)


def set_return_value(result: Any, value: object) -> None:
    object.__setattr__(result, "_return_value", value)


def waiting_thread() -> threading.Thread | None:
    """The thread that is waiting in `async_to_sync` for this coroutine, unless the coroutine has outlived that call."""
    executor: Any = getattr(AsyncToSync.executors, "current", None)
    return None if getattr(executor, "_broken", True) else executor._work_thread


def orm_executor() -> Executor:
    """The executor on which `sync_to_async`, and so the async ORM, works for this context."""
    chosen: Executor | None = getattr(AsyncToSync.executors, "current", None)
    if chosen and not getattr(chosen, "_broken", False):
        return chosen
    context = SyncToAsync.thread_sensitive_context.get(None)
    if context is None:
        return SyncToAsync.single_thread_executor
    return SyncToAsync.context_to_thread_executor.setdefault(context, ThreadPoolExecutor(max_workers=1))


def orm_thread() -> threading.Thread | None:
    """The thread of `orm_executor`, if it has started."""
    executor = orm_executor()
    if isinstance(executor, ThreadPoolExecutor):
        return next(iter(executor._threads), None)
    return getattr(executor, "_work_thread", threading.current_thread())
