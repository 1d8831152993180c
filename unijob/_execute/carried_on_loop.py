"""Showing an async job the carried values that `restore` has set where its coroutine cannot see them.

`restore` is called on the job's thread. A coroutine may run on another, and some state, such as Django's connections,
is kept apart for coroutines even on the same one.
"""

from collections.abc import Coroutine, Generator
from contextlib import ExitStack
from contextvars import Context
from typing import Any

from unijob._hooks import context
from unijob._hooks.context import Carried


async def with_carried_values(work: Coroutine[Any, Any, object]) -> object:
    unseen = [(carried, value) for carried, value in context.set_by_functions() if carried.get() != value]
    if not unseen:
        return await work
    of_the_thread = []
    with ExitStack() as undo:
        for carried, value in unseen:
            try:
                if _belongs_to_the_thread(carried, value):
                    of_the_thread.append((carried, value))
                else:
                    undo.enter_context(carried.set_to(value))
            except Exception:  # it has worked on the job's thread, so it does what a loop forbids, such as a query
                context.hand_down(carried, value)
        return await _SetForEachStep(work, of_the_thread)


def _belongs_to_the_thread(carried: Carried, value: object) -> bool:
    with carried.set_to(value):
        return bool(Context().run(carried.get) == value)


class _SetForEachStep:
    """Other jobs share the loop's thread, so its state is this job's only until the job next awaits."""

    def __init__(self, work: Coroutine[Any, Any, object], values: list[tuple[Carried, object]]) -> None:
        self._work = work
        self._values = values
        for carried, value in values:  # for the tasks that the job starts, whose steps are not ours
            context.hand_down(carried, value)

    def __await__(self) -> Generator[Any, None, object]:
        error: BaseException | None = None
        while True:
            with ExitStack() as undo:
                for carried, value in self._values:
                    undo.enter_context(carried.set_to(value))
                try:
                    awaited = self._work.send(None) if error is None else self._work.throw(error)
                except StopIteration as end:
                    return end.value
            try:
                yield awaited
                error = None
            except BaseException as thrown:
                error = thrown
