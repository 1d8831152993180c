"""The event loops that async jobs run on.

A job on a main thread runs on a loop of that thread's. The jobs of all other threads share one loop, since what an
application opens once, such as an async engine, belongs to the loop that first used it.
"""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from queue import SimpleQueue
from typing import Any

from unijob._compat import off_the_loop
from unijob._execute.carried_on_loop import with_carried_values
from unijob._execute.deadline import CLEAN_UP_TIME
from unijob._execute.greenlets import loop_kept_to_this_greenlet
from unijob._fork import PerProcess
from unijob._job.run import running
from unijob.errors import JobCancelled, JobTimeout

Work = Coroutine[Any, Any, object]

_kept = threading.local()
_runs_tasks: ContextVar[weakref.WeakSet[asyncio.Task[Any]]] = ContextVar("unijob.tasks")
_runs_thread: ContextVar["_WaitingThread | None"] = ContextVar("unijob.thread", default=None)


def complete(work: Work, callers: asyncio.AbstractEventLoop | None = None) -> object:
    """Run it to its end. `callers` is the loop of a caller that awaits this thread."""
    run = running.get(None)
    _runs_thread.set(None)
    if callers:
        value, error = asyncio.run_coroutine_threadsafe(_supervise(work), callers).result()
    elif threading.current_thread() is not threading.main_thread() and not (run and run.inline):
        value, error = _WaitingThread().wait_for(work)
    elif _on_a_loop() or on_own_loop():  # an inline enqueue: loops don't nest
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(copy_context().run, complete, work).result()
    else:
        with loop_kept_to_this_greenlet():
            value, error = _own_loop().run_until_complete(_supervise(work))
    if error is not None:
        raise error
    return value


async def plainly(function: Callable[..., Any], *args: object) -> Any:
    """Call a plain hook or loader, which may block, where it holds up no other job."""
    thread = _runs_thread.get()
    return await thread.call(function, args) if thread else off_the_loop(function, *args)


def shared_loop() -> asyncio.AbstractEventLoop:
    return _shared_loop.get()


def detached_task(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task that belongs to no run, and sees nothing of the one that may be going on."""
    return Context().run(asyncio.get_running_loop().create_task, work)


def on_own_loop() -> bool:
    return hasattr(_kept, "loops") and _own_loop().is_running()


def _on_a_loop() -> bool:
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False


async def _supervise(work: Work) -> tuple[object, BaseException | None]:
    """Await it and return its value and its error, since SystemExit and its kin would tear through the loop."""
    tasks = weakref.WeakSet[asyncio.Task[Any]]()
    _runs_tasks.set(tasks)
    try:
        return await with_carried_values(work), None
    except BaseException as error:
        # What the run started must not overlap its retry.
        if isinstance(error, JobTimeout | JobCancelled):
            started = [task for task in tasks if task.cancel()]
            if started:
                await asyncio.wait(started, timeout=CLEAN_UP_TIME)
        return None, error


class _WaitingThread:
    """A job's thread, which makes its plain calls while it waits for the shared loop."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Context, Callable[..., Any], Any] | None] = SimpleQueue()
        # A context cannot be entered twice, so plain calls have their own, and values are copied both ways.
        self._context = copy_context()

    def wait_for(self, work: Work) -> tuple[object, BaseException | None]:
        _runs_thread.set(self)
        done = asyncio.run_coroutine_threadsafe(_supervise(work), _shared_loop.get())
        done.add_done_callback(lambda done: self._calls.put(None))
        while call := self._calls.get():
            future, tasks_context, function, args = call
            try:
                self._context.run(_adopt, tasks_context)
                future.set_result((self._context.run(function, *args), None))
            except BaseException as error:
                future.set_result((None, error))
        return done.result()

    async def call(self, function: Callable[..., Any], args: Any) -> Any:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._calls.put((future, copy_context(), function, args))
        value, error = await asyncio.wrap_future(future)
        _adopt(self._context)
        if error is not None:
            raise error
        return value


def _adopt(other: Context) -> None:
    for variable, value in other.items():
        if variable.get(other) is not value:
            variable.set(value)


def _new_loop() -> asyncio.AbstractEventLoop:
    def create_task(loop: Any, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        if (tasks := _runs_tasks.get(None)) is not None:
            tasks.add(task)
        return task

    loop = asyncio.new_event_loop()
    loop.set_task_factory(create_task)
    return loop


def _own_loop() -> asyncio.AbstractEventLoop:
    def make() -> asyncio.AbstractEventLoop:
        loop, pid = _new_loop(), os.getpid()
        # It is closed with its thread, but not in a forked child, which shares its selector.
        weakref.finalize(_kept.loops, lambda: loop.close() if pid == os.getpid() and not loop.is_running() else None)
        return loop

    if not hasattr(_kept, "loops"):
        _kept.loops = PerProcess(make)
    loop: asyncio.AbstractEventLoop = _kept.loops.get()
    return loop


def _start_shared_loop() -> asyncio.AbstractEventLoop:
    def keep_running() -> None:
        while True:
            # Those two errors come from a task that a job has left behind.
            with suppress(SystemExit, KeyboardInterrupt), loop_kept_to_this_greenlet():
                loop.run_forever()

    loop = _new_loop()
    threading.Thread(target=Context().run, args=[keep_running], name="unijob-loop", daemon=True).start()
    return loop


_shared_loop = PerProcess(_start_shared_loop)
