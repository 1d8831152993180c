"""Calling a job as a function, as a test does. No hook runs, but an integration can give it what a run would have."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from typing import Any

from unijob._config.registry import Declaration
from unijob._runtime import runtime


@dataclass
class PlainCalls:
    """What stands around them, by the integration's name."""

    plain: dict[str, Callable[[], AbstractContextManager[object]]] = field(default_factory=dict)
    of_coroutines: dict[str, Callable[[], AbstractAsyncContextManager[object]]] = field(default_factory=dict)


def call_plainly(job: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    scopes = runtime[PlainCalls]
    if job.is_async and scopes.of_coroutines:
        return _await_in_scopes(job.function(*args, **kwargs))
    with ExitStack() as entered:
        for scope in scopes.plain.values():
            entered.enter_context(scope())
        return job.function(*args, **kwargs)


async def _await_in_scopes(coroutine: Any) -> Any:
    async with AsyncExitStack() as entered:
        for scope in runtime[PlainCalls].of_coroutines.values():
            await entered.enter_async_context(scope())
        return await coroutine
