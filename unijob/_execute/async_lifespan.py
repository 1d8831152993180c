"""Keeping an async `around_worker` hook open on the event loop that the jobs use, where what it opens belongs."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, cast

from unijob._execute import loops

Hook = Callable[[], AsyncIterator[Any]]


@contextmanager
def held_on_the_jobs_loop(hook: Hook, *, threaded: bool, callers_loop: Any) -> Iterator[None]:
    loop = callers_loop or (loops.shared_loop() if threaded else None)
    task, ending = cast(tuple[asyncio.Task[None], asyncio.Event], loops.complete(_start(hook), loop))
    try:
        yield
    finally:
        loop = task.get_loop()
        if loop.is_running():
            asyncio.run_coroutine_threadsafe(_end(task, ending), loop).result()
        elif not loop.is_closed():  # an inline job's caller may have closed its own, which has cancelled the hook
            loop.run_until_complete(_end(task, ending))


async def _start(hook: Hook) -> tuple[asyncio.Task[None], asyncio.Event]:
    """One task enters and leaves it, as a task group or a cancel scope in it demands."""
    entered, ending = asyncio.get_running_loop().create_future(), asyncio.Event()

    async def hold() -> None:
        async with asynccontextmanager(hook)():
            entered.set_result(None)
            await ending.wait()

    task = loops.detached_task(hold())
    await asyncio.wait([task, entered], return_when=asyncio.FIRST_COMPLETED)
    if task.done():
        task.result()
    return task, ending


async def _end(task: asyncio.Task[None], ending: asyncio.Event) -> None:
    ending.set()
    await task
