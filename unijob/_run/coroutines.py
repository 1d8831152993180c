"""Running an async job, on an event loop that its thread keeps between jobs."""

import asyncio
import inspect
import os
import threading
import time
import weakref
from collections.abc import Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any

from unijob._run.deadline import Deadline
from unijob.errors import JobTimeout

_kept = threading.local()


class _Loop:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.pid = os.getpid()
        weakref.finalize(self, _close, self.loop, self.pid)


def _close(loop: asyncio.AbstractEventLoop, pid: int) -> None:
    if pid == os.getpid() and not loop.is_running():  # a forked child shares its parent's selector
        loop.close()


def complete(job: Coroutine[Any, Any, object], deadline: Deadline | None) -> None:
    if _inside_a_loop():  # an inline enqueue from async code: loops don't nest
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(copy_context().run, complete, job, deadline).result()
    if getattr(getattr(_kept, "loop", None), "pid", None) != os.getpid():
        _kept.loop = _Loop()
    error = _kept.loop.loop.run_until_complete(_supervise(job, deadline))
    if error is not None:
        raise error
    return None


def _inside_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def _supervise(job: Coroutine[Any, Any, object], deadline: Deadline | None) -> BaseException | None:
    """Await the job and return its error, since SystemExit and its kin would tear through the loop."""
    earlier = asyncio.all_tasks()
    try:
        await (job if deadline is None else _Timed(job, deadline))
    except BaseException as error:
        if isinstance(error, JobTimeout):  # what the run started must not overlap its retry
            started = asyncio.all_tasks() - earlier
            for task in started:
                task.cancel()
            await asyncio.gather(*started, return_exceptions=True)
        return error
    return None


class _Timed:
    """Steps through a coroutine, so that JobTimeout is raised inside it whether it awaits or blocks."""

    def __init__(self, job: Coroutine[Any, Any, object], deadline: Deadline) -> None:
        self._job = job
        self._deadline = deadline
        self._woken = False

    def __await__(self) -> Generator[Any, None, None]:
        task = asyncio.current_task()
        assert task is not None
        timer = task.get_loop().call_later(self._deadline.at - time.monotonic(), self._wake, task)
        error: BaseException | None = None
        try:
            while True:
                step = partial(self._job.send, None) if error is None else partial(self._job.throw, error)
                try:
                    awaited = self._deadline.call(step)
                except StopIteration:
                    return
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
