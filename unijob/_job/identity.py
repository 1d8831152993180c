"""Telling a function that is declared twice from two functions that share a name."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

_CONSTANTS = (str, bytes, int, float, Enum, PurePath)
_MOST_ITEMS = 100


class Identity(NamedTuple):
    """It is equal when a module is loaded twice, or an application's factory is called again."""

    wrapped: tuple[str, ...]
    """The module-level functions that it closes over, as a decorator's wrapper does."""
    details: tuple[object, ...]
    """Its code, and the constants that it closes over."""

    @staticmethod
    def of(function: Any) -> "Identity":
        details: list[object] = []
        seen: set[object] = set()
        wrapped, containers, pending = [], [], [function]
        while pending:
            value = pending.pop()
            if inspect.isfunction(value) and value not in seen:
                seen.add(value)
                details.append(value.__code__)
                if value is not function and "<" not in value.__qualname__:
                    wrapped.append(f"{inspect.getmodulename(value.__code__.co_filename)}.{value.__qualname__}")
                pending += _bound_values(value)
            elif isinstance(value, _CONSTANTS):
                details.append(repr(value))
            elif (
                type(value) in (list, tuple, dict, set, frozenset)
                and len(value) <= _MOST_ITEMS
                and id(value) not in seen
            ):
                seen.add(id(value))
                containers.append(value)  # so that its id is not used again
                pending += value.items() if isinstance(value, dict) else value
            elif isinstance(value, partial):
                pending += value.func, value.args, value.keywords
            elif inspect.ismethod(value):
                pending += value.__func__, value.__self__
                if not inspect.isclass(value.__self__):
                    pending.append(_constants_of(value.__self__))
            elif inspect.isclass(value):
                details.append(value.__qualname__)
        return Identity(tuple(wrapped), tuple(details))


def _constants_of(instance: object) -> dict[str, object]:
    return {name: value for name, value in getattr(instance, "__dict__", {}).items() if isinstance(value, _CONSTANTS)}


def _bound_values(function: Any) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is assigned later, like the name of a job that enqueues itself
            yield cell.cell_contents
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
