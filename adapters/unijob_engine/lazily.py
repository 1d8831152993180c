"""An attached adapter needs the clients of both brokers, which a set-up from a URL should not have to import."""

from collections.abc import Callable
from importlib import import_module


def attribute_of(module: str, name: str) -> Callable[[str], object]:
    """A package's `__getattr__`, for one name."""

    def find(asked: str) -> object:
        if asked != name:
            raise AttributeError(f"module {module.partition('.')[0]!r} has no attribute {asked!r}")
        return getattr(import_module(module), name)

    return find
