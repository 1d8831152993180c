"""What Django does around a request, done around a job."""

import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext
from django.conf import settings
from django.db import close_old_connections, connections, reset_queries
from django.utils import timezone, translation

from unijob._compat import off_the_loop
from unijob._config import registry
from unijob._execute import loops
from unijob._hooks.context import carry
from unijob._hooks.hooks import around_perform
from unijob._job.run import Run


def install() -> None:
    carry("language", get=translation.get_language, restore=_in_language)
    carry("timezone", get=_zone, restore=_in_zone)
    around_perform(_with_fresh_connections)


def _in_language(code: str | None) -> AbstractContextManager[Any]:
    return translation.override(code or settings.LANGUAGE_CODE)  # type: ignore[no-any-return]


def _zone() -> str | float:
    """Its name, or for a fixed one its offset in minutes."""
    zone = timezone.get_current_timezone()
    return getattr(zone, "key", None) or float(timezone.now().astimezone(zone).utcoffset().total_seconds() / 60)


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
    if run.inline:  # they are the caller's, and may be in a transaction
        if loops.on_own_loop():
            AsyncToSync.executors.current = _OnThisThread()  # it is set in the job's context alone
        yield
        return
    job = registry.find(run.name)
    with _closing_stale(_close_on_this_thread):
        if not (job and job.is_async):
            yield
        elif threading.current_thread() is threading.main_thread():
            # The async ORM works on asgiref's one thread, which has connections of its own.
            with _closing_stale(lambda: SyncToAsync.single_thread_executor.submit(_close_on_this_thread).result()):
                yield
        else:
            yield from _with_a_thread_of_its_own()


@contextmanager
def _closing_stale(close: Callable[[], object]) -> Iterator[None]:
    close()
    try:
        yield
    finally:
        close()


def _with_a_thread_of_its_own() -> Iterator[None]:
    """Async jobs that share a loop each get a thread for the ORM, and so a connection, as requests do under ASGI."""
    SyncToAsync.thread_sensitive_context.set(context := ThreadSensitiveContext())
    try:
        yield
    finally:
        if thread := SyncToAsync.context_to_thread_executor.pop(context, None):
            with thread:
                thread.submit(connections.close_all)


def _close_on_this_thread() -> None:
    reset_queries()
    close_old_connections()
