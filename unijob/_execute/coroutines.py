"""The hooks, the loaders and the function of an async run."""

import asyncio
import inspect
import time
from collections.abc import Coroutine, Generator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from unijob._execute.call import Call
from unijob._execute.deadline import Deadline
from unijob._execute.loops import plainly
from unijob._job.run import Run
from unijob._serialization.values import NotLoaded
from unijob.errors import JobTimeout


async def perform(run: Run, hooks: list[Any], call: Call) -> object:
    """The hooks and the job in one task, so that a hook's timeout or task group holds the job."""
    async with AsyncExitStack() as entered:
        for hook in hooks:
            if inspect.isasyncgenfunction(hook):
                await entered.enter_async_context(asynccontextmanager(hook)(run))
            else:
                plain = contextmanager(hook)(run)
                await plainly(plain.__enter__)
                entered.push_async_exit(partial(plainly, plain.__exit__))
        with call:
            return await finish(call, await _begin(call))
    return None  # a hook swallowed the job's error


async def finish(call: Call, result: Any) -> object:
    """Await the loaders that are async, and then the job."""
    while isinstance(result, NotLoaded):
        await _within(call.deadline, result.load())
        result = await _begin(call)
    return await _within(call.deadline, result) if inspect.iscoroutine(result) else result


async def _begin(call: Call) -> Any:
    try:
        return await plainly(call)
    except NotLoaded as loading:
        return loading


async def _within(deadline: Deadline | None, work: Coroutine[Any, Any, object]) -> object:
    return await (work if deadline is None else _Timed(work, deadline))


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
