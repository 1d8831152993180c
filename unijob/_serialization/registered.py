"""Argument types that users add."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from unijob._serialization.scalars import BUILT_IN
from unijob.errors import ConfigurationError

T = TypeVar("T")


class Registered(NamedTuple):
    cls: type
    name: str
    encode: Callable[[Any], object]
    decode: Callable[[Any], object]


by_class: dict[type, Registered] = {}
by_name: dict[str, Registered] = {}


families: dict[str, Registered] = {}


plain: dict[type, Callable[[Any], object]] = {}
"""For a framework's stand-ins, such as Django's lazy strings: how each becomes the plain value that is sent."""


def find_plain(value: object) -> Callable[[Any], object] | None:
    return next((convert for cls, convert in plain.items() if isinstance(value, cls)), None)


def find(value: object) -> Registered | None:
    # isinstance sees through a proxy, such as Django's request.user.
    exact = by_class.get(type(value))
    return exact or next((each for each in families.values() if isinstance(value, each.cls)), None)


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
    taken = by_name.get(name)
    if taken and taken.cls.__qualname__ != cls.__qualname__:
        raise ConfigurationError(f"The type name {name!r} belongs to {taken.cls.__qualname__}; choose another.")
    by_class[cls] = by_name[name] = Registered(cls, name, encode, decode)
    if subclasses:
        families[name] = by_name[name]
