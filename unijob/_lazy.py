"""Names of a package that are imported at their first use."""

from collections.abc import Callable
from importlib import import_module


def from_modules(package: str, **modules: str) -> Callable[[str], object]:
    """The package's `__getattr__`. Each keyword is a name, with the module that defines it."""

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find
