"""Argument types that users add."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from unijob._real_time import Real, real_date, real_datetime
from unijob._runtime import runtime
from unijob._serialization.scalars import BUILT_IN
from unijob.errors import ConfigurationError

T = TypeVar("T")

# By the package that a value's class comes from, which unijob then need not import.
_STAND_INS: dict[str, dict[type, Callable[[Any], object]]] = {
    "freezegun": {Real.datetime: real_datetime, Real.date: real_date},
    "rest_framework": {dict: dict, list: list, str: str.__str__},
}


class Registered(NamedTuple):
    cls: type
    name: str
    encode: Callable[[Any], object]
    decode: Callable[[Any], object]


@dataclass
class Types:
    by_class: dict[type, Registered] = field(default_factory=dict)
    by_name: dict[str, Registered] = field(default_factory=dict)
    with_subclasses: dict[str, Registered] = field(default_factory=dict)
    plain: dict[type, Callable[[Any], object]] = field(default_factory=dict)
    """For a framework's stand-ins, such as Django's lazy strings: how each becomes the plain value that is sent."""


def find(value: object) -> Registered | None:
    # isinstance sees through a proxy, such as Django's request.user.
    types = runtime[Types]
    exact = types.by_class.get(type(value))
    return exact or next((each for each in types.with_subclasses.values() if isinstance(value, each.cls)), None)


def find_plain(value: object) -> Callable[[Any], object] | None:
    """The function that gives the plain value which this one stands for, if it is only a stand-in."""
    package = type(value).__module__.partition(".")[0]
    stand_ins = runtime[Types].plain | _STAND_INS.get(package, {})
    return next((convert for cls, convert in stand_ins.items() if isinstance(value, cls)), None)


def register_type(
    cls: type[T],
    name: str,
    *,
    encode: Callable[[T], Any],
    decode: Callable[[Any], T | Awaitable[T]],
    subclasses: bool = False,
) -> None:
    """Let instances of exactly `cls` be arguments, or with `subclasses` those of its subclasses too.

        unijob.register_type(Fraction, "fraction", encode=str, decode=Fraction)

    `encode` returns any value that is itself a valid argument. `decode`, which may be async, runs on the worker before
    each run, under the job's timeout and retry rules.
    `name` is stored in messages: keep it when the class moves.
    """
    if not (isinstance(cls, type) and isinstance(name, str) and name and callable(encode) and callable(decode)):
        raise ConfigurationError("register_type takes a class, a name, and the functions encode= and decode=.")
    if cls in BUILT_IN:
        raise ConfigurationError(f"{cls.__name__} is built in and cannot be registered; register a subclass of it.")
    types = runtime[Types]
    taken = types.by_name.get(name)
    if taken and taken.cls.__qualname__ != cls.__qualname__:
        raise ConfigurationError(f"The type name {name!r} belongs to {taken.cls.__qualname__}; choose another.")
    types.by_class[cls] = types.by_name[name] = Registered(cls, name, encode, decode)
    if subclasses:
        types.with_subclasses[name] = types.by_name[name]
