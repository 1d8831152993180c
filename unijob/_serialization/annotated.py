"""The classes that a parameter's annotation names. They are the only ones a message can ask for."""

import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable
from enum import Enum
from functools import cached_property
from typing import Any

import msgspec


def is_model(cls: type) -> bool:
    # A program that has a model has imported Pydantic, so unijob never needs to.
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def label(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def signature_of(function: Callable[..., object]) -> tuple[inspect.Signature, dict[str, Any]]:
    """A function's signature, with annotations that may be unresolved, and the names that they can use."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    else:
        signature = inspect.signature(function)
    return signature, getattr(inspect.unwrap(function), "__globals__", _NO_NAMES)


class _Scope(dict[str, Any]):
    """Names for evaluating an annotation. One that exists only for type checkers doesn't hide its neighbours."""

    def __init__(self, names: dict[str, Any], missing: set[str]) -> None:
        super().__init__(vars(sys.modules["builtins"]) | names)
        self.missing = missing

    def __missing__(self, name: str) -> object:
        self.missing.add(name)
        return object


class AnnotatedClasses:
    """Resolved at first use, since an annotation may name what is defined later, or never imported."""

    def __init__(self, *annotations: tuple[object, dict[str, Any]]) -> None:
        """Each annotation comes with the names that it was written among."""
        self.annotations = annotations
        self.unresolved: set[str] = set()

    @cached_property
    def classes(self) -> dict[type, bool]:
        """Each class, and whether a Pydantic model has it as a field."""
        found: dict[type, bool] = {}
        seen: dict[tuple[object, int, bool], object] = {}
        pending: list[tuple[Any, dict[str, Any], bool]] = [(*each, False) for each in self.annotations]
        while pending:
            hint, names, in_model = pending.pop()
            key = (hint if isinstance(hint, str) else id(hint), id(names), in_model)
            if key in seen:
                continue
            seen[key] = hint  # held, so that its id is not used again
            if isinstance(hint, type):
                found[hint] = in_model or found.get(hint, False)
                inside = in_model or is_model(hint)
                pending += [(part, scope, inside) for part, scope in _members(hint)]
            else:
                pending += [(part, _home(hint, names), in_model) for part in self._parts(hint, names)]
        return found

    def find(self, wanted: str) -> type | None:
        """The class with that label, or else the only one with its name: the class may have moved."""
        name = wanted.partition(":")[2]
        alike = [cls for cls in self.classes if cls.__qualname__ == name]
        exact = [cls for cls in alike if label(cls) == wanted] or alike
        return exact[0] if len(exact) == 1 else None

    def _parts(self, hint: Any, names: dict[str, Any]) -> list[Any]:
        if isinstance(hint, typing.ForwardRef):
            return [hint.__forward_arg__]
        if isinstance(hint, str):
            try:
                # The text comes from the job's source, never from a message.
                return [eval(hint, {}, _Scope(names, self.unresolved))]
            except Exception:
                self.unresolved.add(hint)
                return []
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin is typing.Literal:
            return [type(value) for value in arguments if isinstance(value, Enum)]
        if origin is typing.Annotated:
            return [arguments[0]]
        if origin is not None:
            return [origin, *arguments]
        if isinstance(hint, typing.TypeVar):
            return [hint.__bound__, *hint.__constraints__]
        # NewType, and the `type` statement.
        return [getattr(hint, name) for name in ("__supertype__", "__value__") if hasattr(hint, name)]


def _home(hint: object, otherwise: dict[str, Any]) -> dict[str, Any]:
    """The names that a TypedDict's forward reference was written among."""
    module = sys.modules.get(getattr(hint, "__forward_module__", None) or "")
    return vars(module) if module else otherwise


def _members(cls: Any) -> list[tuple[object, dict[str, Any]]]:
    if is_model(cls):
        names = _module_names(cls)
        return [(field.annotation, names) for field in cls.model_fields.values()]
    if dataclasses.is_dataclass(cls):
        # From the base classes up, so that each field is read among the names of the module that declares it.
        homes = {
            field: _module_names(base)
            for base in cls.__mro__  # type: ignore[union-attr]
            for field in vars(base).get("__dataclass_fields__", {}).values()
        }
        return [(field.type, homes[field]) for field in dataclasses.fields(cls)]
    if hasattr(cls, "__required_keys__") or is_named_tuple(cls) or issubclass(cls, msgspec.Struct):  # or a TypedDict
        return [(hint, _module_names(base)) for base in cls.__mro__ for hint in _annotations_of(base).values()]
    return []


def _annotations_of(cls: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        return get_annotations(cls, format=Format.FORWARDREF)
    return inspect.get_annotations(cls)


def _module_names(cls: type) -> dict[str, Any]:
    module = sys.modules.get(cls.__module__)
    return vars(module) if module else _NO_NAMES


_NO_NAMES: dict[str, Any] = {}
