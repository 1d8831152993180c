"""A job's default name, which must be the same in the producer and in the worker."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path


def origin(function: Callable[..., object]) -> str:
    """`module.function`, with a script named as the module that a worker would import it as."""
    return ".".join(_place(function))


def default_name(function: Callable[..., object]) -> str:
    module, qualified_name = _place(function)
    return f"{module}.{qualified_name.rpartition('<locals>.')[2]}"


def _place(function: Callable[..., object]) -> tuple[str, str]:
    """A bound method goes by the class that it is bound to, since the classes that inherit it share its own name."""
    module, qualified_name = function.__module__, function.__qualname__
    method = inspect.unwrap(function, stop=inspect.ismethod)
    if inspect.ismethod(method):
        owner = method.__self__ if inspect.isclass(method.__self__) else type(method.__self__)
        if method.__name__ not in vars(owner):
            module, qualified_name = owner.__module__, f"{owner.__qualname__}.{method.__name__}"
    if module in ("__main__", "__mp_main__"):
        module = _script_name(module)
    return module, qualified_name


def is_a_wrapper(function: Callable[..., object]) -> bool:
    """Whether it is a decorator's inner function: one that has been returned, or that closes over a given function."""
    enclosing, nested, _ = function.__qualname__.rpartition(".<locals>.")
    frame = inspect.currentframe()
    while nested and frame and frame.f_code.co_qualname != enclosing:
        frame = frame.f_back
    if not (nested and frame and inspect.isfunction(function)):
        return bool(nested)
    given = set(inspect.getargvalues(frame).args) & set(function.__code__.co_freevars)
    return any(inspect.isfunction(each) and "<" not in each.__qualname__ for each in map(frame.f_locals.get, given))


def _script_name(name: str) -> str:
    module = sys.modules[name]
    if spec := getattr(module, "__spec__", None):
        return str(spec.name)
    file = Path(getattr(module, "__file__", "")).absolute()
    if not file.is_file():
        return name
    parts = [file.stem]
    for folder in file.parents:
        if not (folder / "__init__.py").is_file():
            break
        parts.insert(0, folder.name)
    return ".".join(parts)
