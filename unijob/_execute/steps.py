"""Steps: long jobs that resume where they stopped."""

from collections.abc import Awaitable, Callable
from inspect import isawaitable, iscoroutine
from typing import Any, TypeVar

from unijob._execute.step_log import OpenStep, StepLog, current_step_log
from unijob.errors import InvalidOption

T = TypeVar("T")


class Step:
    """What a step's function is given. Each of its methods is a checkpoint, and may interrupt the job."""

    def __init__(self, name: str, cursor: Any, run: tuple[StepLog, OpenStep] | None) -> None:
        self.name = name
        self._cursor = cursor
        self._run = run

    @property
    def cursor(self) -> Any:
        """Where this step is: `start` at first, and after a resume what it was set to last."""
        return self._cursor

    def set(self, cursor: Any) -> None:
        """Move the cursor. Call it once the work up to there is done."""
        self._cursor = cursor
        if self._run:
            self._run[1].cursor = cursor
        self.checkpoint()

    def advance(self, *, after: Any = None) -> None:
        """Move the cursor on by one, or to one past `after`."""
        last = self._cursor if after is None else after
        if not isinstance(last, int):
            raise InvalidOption(f"The step {self.name!r} cannot advance from a {type(last).__name__}; give it start=0.")
        self.set(last + 1)

    def checkpoint(self) -> None:
        """Let the job be interrupted here."""
        if self._run:
            progress, running = self._run
            progress.note_cursor(running)
            progress.checkpoint()


def step(name: str, function: Callable[[Step], T], *, start: Any = None, isolated: bool = False) -> T:
    """Run `function` as a named part of the job, unless an earlier run finished it, and return its value.

        def load(step: unijob.Step) -> None:
            for row in rows(after=step.cursor):
                save(row)
                step.set(row.id)

        unijob.step("load", load, start=0)

    When the worker is stopping, the next checkpoint hands the job back with its progress, and it resumes there.
    Code outside steps runs again. An `isolated` step gets a run of its own. Outside a run, this is a plain call.
    """
    entered = _Entered(name, function, start, isolated)
    if entered.kept is not None:
        return entered.kept[0]  # type: ignore[no-any-return]
    with entered as given:
        value = function(given)
        if iscoroutine(value):
            value.close()
            raise InvalidOption(f"The step {name!r} is async; write await unijob.astep(...).")
        return entered.finish(value)


async def astep(name: str, function: Callable[[Step], Awaitable[T]], *, start: Any = None, isolated: bool = False) -> T:
    """`step`, for an async function."""
    entered = _Entered(name, function, start, isolated)
    if entered.kept is not None:
        return entered.kept[0]  # type: ignore[no-any-return]
    with entered as given:
        awaitable = function(given)
        if not isawaitable(awaitable):
            raise InvalidOption(f"The step {name!r} is not async; write unijob.step(...).")
        return entered.finish(await awaitable)


class _Entered:
    def __init__(self, name: str, function: Callable[..., object], start: Any, isolated: bool) -> None:
        if not isinstance(name, str) or not callable(function):
            raise InvalidOption('A step takes a name and a function: unijob.step("load", lambda step: load()).')
        progress = current_step_log.get(None)
        state = progress.begin(name, function, start, isolated=isolated) if progress else None
        self.kept = state if isinstance(state, tuple) else None
        self._run = (progress, state) if progress and isinstance(state, OpenStep) else None
        self._step = Step(name, self._run[1].cursor if self._run else start, self._run)

    def __enter__(self) -> Step:
        return self._step

    def finish(self, value: T) -> T:
        if self._run:
            self._run[0].finish(self._run[1], value)
        return value

    def __exit__(self, *error: object) -> None:
        if self._run:
            self._run[0].leave(self._run[1])
