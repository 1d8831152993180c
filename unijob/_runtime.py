"""All that a process remembers: its settings, jobs, hooks and the like."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")


class Runtime(dict[type, Any]):
    """Each module keeps its state in a class of its own. `runtime[Registry]` is the instance, made at first use."""

    if TYPE_CHECKING:

        def __getitem__(self, kind: type[T]) -> T: ...

    def __missing__(self, kind: type) -> Any:
        return self.setdefault(kind, kind())

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Work on a copy, so that what a test configures, declares or registers ends with it."""
        before = self.copy()
        self.update({kind: _copy(part) for kind, part in before.items()})
        try:
            yield
        finally:
            self.clear()
            self.update(before)


def _copy(part: object) -> object:
    twin = copy(part)
    vars(twin).update({name: copy(value) for name, value in vars(part).items() if type(value) in (list, dict, set)})
    return twin


runtime = Runtime()
