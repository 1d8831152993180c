"""What Django does around a request, done around a job."""

import inspect
import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any

from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext
from django.conf import settings
from django.db import close_old_connections, connections, reset_queries
from django.utils import timezone, translation

from unijob._compat import off_the_loop
from unijob._config import registry
from unijob._execute import loops
from unijob._hooks.context import carry_by_default, set_by_functions
from unijob._hooks.hooks import around_perform, hooks_for
from unijob._job.run import Run, current
from unijob._runtime import runtime
from unijob._threads import Scopes
from unijob.contrib.django.compat import orm_executor


def install() -> None:
    carry_by_default("language", get=translation.get_language, restore=_in_language, distinct=False)
    carry_by_default("timezone", get=_zone, restore=_in_zone, distinct=False)
    install_for_runs()


def install_for_runs() -> None:
    around_perform(_with_fresh_connections)
    runtime[Scopes].of_coroutines["django"] = _with_the_async_orm


def _in_language(code: str | None) -> AbstractContextManager[Any]:
    return translation.override(code or settings.LANGUAGE_CODE)  # type: ignore[no-any-return]


def _zone() -> str | float:
    """The current time zone's name, or for a fixed one its offset in minutes."""
    zone = timezone.get_current_timezone()
    name: str | None = getattr(zone, "key", None)
    if name:
        return name
    return float(timezone.now().astimezone(zone).utcoffset().total_seconds() / 60)


def _in_zone(zone: str | float | None) -> AbstractContextManager[Any]:
    return timezone.override(timezone.get_fixed_timezone(zone) if isinstance(zone, float) else zone)  # type: ignore[no-any-return]


class _OnThisThread(Executor):
    """Where the async ORM of an inline job works. On asgiref's thread, it would not see the caller's transaction."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        # asgiref notes the loop for this thread's `async_to_sync`, which would wait for ever: the loop is blocked
        # during this call, and idle after the job.
        noted = dict(vars(SyncToAsync.threadlocal))
        call = partial(function, *args, **kwargs)  # a partial of a partial is flat
        given = [None if isinstance(each, AbstractEventLoop) else each for each in call.args]
        try:
            future.set_result(off_the_loop(partial(call.func, *given, **call.keywords)))
        except Exception as error:
            future.set_exception(error)
        finally:
            vars(SyncToAsync.threadlocal).update(noted)
        return future


def _with_fresh_connections(run: Run) -> Iterator[None]:
    with ExitStack() as entered:
        if not run.inline:  # then they are the caller's, and may be in a transaction
            entered.enter_context(_closing_stale(_close_on_this_thread))
        elif loops.on_own_loop():
            AsyncToSync.executors.current = _OnThisThread()  # it is set in the job's context alone
        if _has_a_coroutine(run):
            entered.enter_context(_with_the_async_orm())
        yield


def _has_a_coroutine(run: Run) -> bool:
    job = registry.find(run.name)
    if job and job.is_async:
        return True
    return any(map(inspect.isasyncgenfunction, hooks_for("around_perform", run.name)))


@contextmanager
def _with_the_async_orm() -> Iterator[None]:
    """Prepare the thread on which a coroutine's queries are made. It has connections of its own."""
    thread: AbstractContextManager[None]
    if current().inline:
        thread = nullcontext()
    elif threading.current_thread() is threading.main_thread():
        thread = _closing_stale(lambda: SyncToAsync.single_thread_executor.submit(_close_on_this_thread).result())
    else:
        thread = _with_a_thread_of_its_own()
    with thread, _carried_to_the_orm():
        yield


@contextmanager
def _carried_to_the_orm() -> Iterator[None]:
    """Set the carried values on that thread too, since one such as a tenant's schema belongs to the connection."""
    in_the_context = (_in_language, _in_zone)  # asgiref takes these along
    values = [(carried, value) for carried, value in set_by_functions() if carried.restore not in in_the_context]
    if not values:
        yield
        return
    executor, context, entered = orm_executor(), copy_context(), ExitStack()

    def enter() -> None:
        for carried, value in values:
            entered.enter_context(carried.set_to(value))

    try:
        executor.submit(context.run, enter).result()
        yield
    finally:
        executor.submit(context.run, entered.close).result()


@contextmanager
def _closing_stale(close: Callable[[], object]) -> Iterator[None]:
    close()
    try:
        yield
    finally:
        close()


@contextmanager
def _with_a_thread_of_its_own() -> Iterator[None]:
    """Async jobs that share a loop each get a thread for the ORM, and so a connection, as requests do under ASGI."""
    context = ThreadSensitiveContext()
    SyncToAsync.thread_sensitive_context.set(context)
    try:
        yield
    finally:
        if thread := SyncToAsync.context_to_thread_executor.pop(context, None):
            with thread:
                thread.submit(connections.close_all)


def _close_on_this_thread() -> None:
    reset_queries()
    close_old_connections()
