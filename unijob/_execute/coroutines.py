"""The hooks, the loaders and the function of an async run."""

import asyncio
import inspect
import time
from collections.abc import Coroutine, Generator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from unijob._execute.call import Call
from unijob._execute.loops import plainly
from unijob._job.run import Run
from unijob._serialization.values import NotLoaded
from unijob.errors import JobCancelled, JobTimeout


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
        await _Stoppable(result.load(), call)
        result = await _begin(call)
    return await _Stoppable(result, call) if inspect.iscoroutine(result) else result


async def _begin(call: Call) -> Any:
    try:
        return await plainly(call)
    except NotLoaded as loading:
        return loading


class _Stoppable:
    """Steps through a coroutine, so that a timeout or a cancel is raised inside it whether it awaits or blocks."""

    def __init__(self, job: Coroutine[Any, Any, object], call: Call) -> None:
        self._job, self._call = job, call
        self._woken_by: type[BaseException] | None = None
        self._task: asyncio.Task[Any] | None = None

    def __await__(self) -> Generator[Any, None, object]:
        task = self._task = asyncio.current_task()
        assert task is not None
        loop, deadline, interrupt = task.get_loop(), self._call.deadline, self._call.interrupt
        timer = deadline and loop.call_later(deadline.at - time.monotonic(), self._wake, deadline, JobTimeout)
        interrupt.on_request.append(
            lambda: self._task and loop.call_soon_threadsafe(self._wake, interrupt, JobCancelled)
        )
        error: BaseException | None = None
        try:
            while True:
                step = partial(self._job.send, None) if error is None else partial(self._job.throw, error)
                try:
                    awaited = self._call.stoppably(step)
                except StopIteration as end:
                    return end.value
                except (JobTimeout, JobCancelled) as stopped:
                    if inspect.getcoroutinestate(self._job) == inspect.CORO_CLOSED:
                        raise
                    error = stopped  # it rang just outside the job
                    continue
                try:
                    yield awaited
                    error = None
                except BaseException as thrown:
                    error = thrown
                if self._woken_by:
                    error, self._woken_by = self._woken_by(), None
                    task.uncancel()
        finally:
            self._task = None
            if timer:
                timer.cancel()

    def _wake(self, bell: Any, error: type[BaseException]) -> None:
        if self._task and not (bell.rung or self._woken_by):
            bell.rung, self._woken_by = True, error
            self._task.cancel()
