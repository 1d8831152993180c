"""The hooks, the loaders and the function of an async run."""

import asyncio
import inspect
import threading
import time
from collections.abc import Coroutine, Generator
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from unijob._execute.around import async_hook, plain_hook
from unijob._execute.call import Call
from unijob._execute.deadline import Deadline
from unijob._execute.interrupt import Interrupt
from unijob._execute.loops import plainly
from unijob._job.run import Run
from unijob._serialization.values import NotLoaded
from unijob.errors import JobCancelled, JobTimeout

_STALL = 0.05  # seconds of one step


async def perform(run: Run, hooks: list[Any], call: Call) -> object:
    """The hooks and the job in one task, so that a hook's timeout or task group holds the job."""
    async with AsyncExitStack() as entered:
        for hook in hooks:
            if inspect.isasyncgenfunction(hook):
                await entered.enter_async_context(async_hook(hook, run, call))
            else:
                plain = plain_hook(hook, run, call)
                await plainly(plain.__enter__)
                entered.push_async_exit(partial(plainly, plain.__exit__))
        with call:
            call.value = await finish(call, await _begin(call))
        return call.value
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


class _Stalls(threading.local):
    seconds = 0.0
    """How long jobs have blocked this thread's loop, in all."""


_stalls = _Stalls()


class _Stoppable:
    """Steps through a coroutine, so that a timeout or a cancel is raised inside it whether it awaits or blocks.

    The time for which other jobs block the loop does not count against its timeout.
    """

    def __init__(self, job: Coroutine[Any, Any, object], call: Call) -> None:
        self._job, self._call = job, call
        self._woken_by: type[BaseException] | None = None
        self._task: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._stalled = _stalls.seconds

    def __await__(self) -> Generator[Any, None, object]:
        task = self._task = asyncio.current_task()
        assert task is not None
        loop, interrupt = task.get_loop(), self._call.interrupt
        self._watch_the_time()
        interrupt.on_request.append(
            lambda: self._task and loop.call_soon_threadsafe(self._wake, interrupt, JobCancelled)
        )
        error: BaseException | None = None
        try:
            while True:
                try:
                    awaited = self._step(error)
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
            if self._timer:
                self._timer.cancel()

    def _step(self, error: BaseException | None) -> Any:
        self._make_up_for_stalls()
        step = partial(self._job.send, None) if error is None else partial(self._job.throw, error)
        began = time.monotonic()
        try:
            return self._call.stoppably(step)
        finally:
            took = time.monotonic() - began
            if took > _STALL:  # the other jobs get that time back, and this one does not
                _stalls.seconds += took
                self._stalled = _stalls.seconds

    def _make_up_for_stalls(self) -> None:
        if _stalls.seconds > self._stalled:
            self._call.extend(_stalls.seconds - self._stalled)
            self._stalled = _stalls.seconds

    def _watch_the_time(self) -> None:
        self._make_up_for_stalls()
        deadline = self._call.deadline
        if not deadline:
            return
        left = deadline.at - time.monotonic()
        if left > 0 or not self._timer:  # the first look only sets the timer, since the job has not begun
            self._timer = asyncio.get_running_loop().call_later(left, self._watch_the_time)
        else:
            self._wake(deadline, JobTimeout)

    def _wake(self, bell: Deadline | Interrupt, error: type[BaseException]) -> None:
        if self._task and not (bell.rung or self._woken_by):
            bell.mark_rung()
            self._woken_by = error
            self._task.cancel()
