"""Running an async job, on an event loop that its thread keeps between jobs."""

import asyncio
import inspect
import os
import threading
import time
import weakref
from collections.abc import Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from unijob._compat import off_the_loop
from unijob._execute.call import Call
from unijob._execute.deadline import CLEAN_UP_TIME, Deadline
from unijob._fork import PerProcess
from unijob._job.run import Run
from unijob._serialization.values import NotLoaded
from unijob.errors import JobTimeout

_kept = threading.local()


def _own_loop() -> asyncio.AbstractEventLoop:
    if not hasattr(_kept, "loops"):
        _kept.loops = PerProcess(_new_loop)
    loop: asyncio.AbstractEventLoop = _kept.loops.get()
    return loop


def _new_loop() -> asyncio.AbstractEventLoop:
    loop, pid = asyncio.new_event_loop(), os.getpid()
    # It is closed with its thread, but not in a forked child, which shares its selector.
    weakref.finalize(_kept.loops, lambda: pid == os.getpid() and not loop.is_running() and loop.close())
    return loop


def complete(work: Coroutine[Any, Any, object], callers: asyncio.AbstractEventLoop | None = None) -> object:
    """Run it to its end: on the loop of a caller that awaits this thread, or else on this thread's own."""
    if callers:
        value, error = asyncio.run_coroutine_threadsafe(_supervise(work, own_loop=False), callers).result()
    else:
        if _on_a_loop() or on_own_loop():  # an inline enqueue: loops don't nest
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(copy_context().run, complete, work).result()
        value, error = _own_loop().run_until_complete(_supervise(work, own_loop=True))
    if error is not None:
        raise error
    return value


def _on_a_loop() -> bool:
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False


def on_own_loop() -> bool:
    return hasattr(_kept, "loops") and _own_loop().is_running()


async def perform(run: Run, hooks: list[Any], call: Call) -> object:
    """The hooks and the job in one task, so that a hook's timeout or task group holds the job."""
    async with AsyncExitStack() as entered:
        for hook in hooks:
            if inspect.isasyncgenfunction(hook):
                await entered.enter_async_context(asynccontextmanager(hook)(run))
            else:
                plain = contextmanager(hook)(run)
                off_the_loop(plain.__enter__)
                entered.push(partial(off_the_loop, plain.__exit__))
        with call:
            return await finish(call, _begin(call))
    return None  # a hook swallowed the job's error


async def finish(call: Call, result: Any) -> object:
    """Await the loaders that are async, and then the job."""
    while isinstance(result, NotLoaded):
        await _within(call.deadline, result.load())
        result = _begin(call)
    return await _within(call.deadline, result) if inspect.iscoroutine(result) else result


def _begin(call: Call) -> Any:
    try:
        return off_the_loop(call)
    except NotLoaded as loading:
        return loading


async def _within(deadline: Deadline | None, work: Coroutine[Any, Any, object]) -> object:
    return await (work if deadline is None else _Timed(work, deadline))


async def _supervise(work: Coroutine[Any, Any, object], *, own_loop: bool) -> tuple[object, BaseException | None]:
    """Await it and return its value and its error, since SystemExit and its kin would tear through the loop."""
    earlier = asyncio.all_tasks()
    try:
        return await work, None
    except BaseException as error:
        if own_loop and isinstance(error, JobTimeout):  # what the run started must not overlap its retry
            started = asyncio.all_tasks() - earlier
            for task in started:
                task.cancel()
            if started:
                await asyncio.wait(started, timeout=CLEAN_UP_TIME)
        return None, error


class _Timed:
    """Steps through a coroutine, so that JobTimeout is raised inside it whether it awaits or blocks."""

    def __init__(self, job: Coroutine[Any, Any, object], deadline: Deadline) -> None:
        self._job = job
        self._deadline = deadline
        self._woken = False

    def __await__(self) -> Generator[Any, None, object]:
        task = asyncio.current_task()
        assert task is not None
        timer = task.get_loop().call_later(self._deadline.at - time.monotonic(), self._wake, task)
        error: BaseException | None = None
        try:
            while True:
                step = partial(self._job.send, None) if error is None else partial(self._job.throw, error)
                try:
                    awaited = self._deadline.call(step)
                except StopIteration as end:
                    return end.value
                except JobTimeout as timeout:
                    if inspect.getcoroutinestate(self._job) == inspect.CORO_CLOSED:
                        raise
                    error = timeout  # it rang just outside the job
                    continue
                try:
                    yield awaited
                    error = None
                except BaseException as thrown:
                    error = thrown
                if self._woken:
                    self._woken, error = False, JobTimeout()
                    task.uncancel()
        finally:
            timer.cancel()

    def _wake(self, task: asyncio.Task[Any]) -> None:
        if not self._deadline.rung:
            self._deadline.rung = self._woken = True
            task.cancel()
