"""`around_perform` hooks as context managers, under `contextmanager`'s rules. Their `yield` gives the job's value."""

from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, contextmanager
from typing import Any

from unijob._execute.call import Call
from unijob._job.run import Run


def plain_hook(hook: Callable[[Run], Any], run: Run, call: Call) -> AbstractContextManager[Any]:
    resumed: Any = _Resumed(hook(run), call)
    return contextmanager(lambda: resumed)()


def async_hook(hook: Callable[[Run], Any], run: Run, call: Call) -> AbstractAsyncContextManager[Any]:
    resumed: Any = _AsyncResumed(hook(run), call)
    return asynccontextmanager(lambda: resumed)()


class _Resumed:
    """A generator that `next` resumes with the call's value. That is None until the job has returned."""

    def __init__(self, generator: Generator[Any, Any, None], call: Call) -> None:
        self._generator, self._call = generator, call
        self.throw, self.close = generator.throw, generator.close

    def __next__(self) -> Any:
        return self._generator.send(self._call.value)


class _AsyncResumed:
    def __init__(self, generator: AsyncGenerator[Any, Any], call: Call) -> None:
        self._generator, self._call = generator, call
        self.athrow, self.aclose = generator.athrow, generator.aclose

    def __anext__(self) -> Any:
        return self._generator.asend(self._call.value)
