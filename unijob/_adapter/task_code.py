"""Reading the code of a host's task, to learn what it asks of its backend. None of that code is run."""

import ast
import inspect
import site
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import CodeType
from typing import Any

_MOST_FUNCTIONS = 200


def innermost(function: Callable[..., Any]) -> Any:
    """Return the plain function under a method and its decorators."""
    found = inspect.unwrap(function)
    return getattr(found, "__func__", found)


def module_of(thing: Any) -> str:
    while isinstance(thing, partial):
        thing = thing.func
    return str(getattr(thing, "__module__", None) or type(thing).__module__)


def is_applications_own(module: str, beside: str) -> bool:
    """An application may be installed like a library, so all in the package of the module `beside` counts too."""
    package = module.partition(".")[0]
    if package == beside.partition(".")[0]:
        return True
    if package == "unijob" or package.startswith("unijob_"):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and not file.startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    return (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


def names_used(function: Callable[..., Any]) -> set[str]:
    """Return the global names and attributes that it uses, with its decorators and the application's own helpers.

    A method that is called is there once more, as in ".retry(".
    """
    beside = module_of(innermost(function))
    names: set[str] = set()
    seen: set[CodeType] = set()
    waiting: list[Any] = [function]
    while waiting and len(seen) < _MOST_FUNCTIONS:
        current = waiting.pop()
        if inspect.ismethod(current):
            current = current.__func__
        if not inspect.isfunction(current):
            continue
        waiting.append(getattr(current, "__wrapped__", None))
        # A wrapper has taken the name of its function's module, but not the globals.
        if current.__code__ in seen or not is_applications_own(current.__globals__.get("__name__", ""), beside):
            continue
        seen.add(current.__code__)
        its_names = set(_names_in(current.__code__))
        names |= its_names | _methods_called(current.__code__)
        waiting += [current.__globals__.get(name) for name in its_names]
        waiting += _closure_of(current)
    return names


def uses_first_argument(function: Callable[..., Any]) -> bool:
    """Return False only if it is certain that nothing looks at that argument."""
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__") or not function.__code__.co_argcount:
        return True
    nodes = list(_nodes_in_body(function.__code__))
    name = function.__code__.co_varnames[0]
    return not nodes or any(isinstance(node, ast.Name) and node.id in (name, "super") for node in nodes)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _methods_called(code: CodeType) -> set[str]:
    calls = (node.func for node in _nodes_in_body(code) if isinstance(node, ast.Call))
    return {f".{called.attr}(" for called in calls if isinstance(called, ast.Attribute)}


def _nodes_in_body(code: CodeType) -> Iterator[ast.AST]:
    """It yields nothing if the source is not at hand."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return
    for statement in getattr(definition, "body", [definition]):
        yield from ast.walk(statement)


def _closure_of(function: Any) -> Iterator[object]:
    """A decorator without `functools.wraps` keeps its function only there."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it has no value yet
            continue
