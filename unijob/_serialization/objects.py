"""Taking apart and rebuilding instances of annotated classes.

Constructors and validators are not run again: they ran in the caller, and a second pass could change the value.
"""

import dataclasses
import inspect
from enum import Enum, Flag
from importlib import import_module
from typing import Any

import msgspec

from unijob._serialization.annotated import is_model, is_named_tuple

_SET, _EXTRA, _PRIVATE = "(set)", "(extra)", "(private)"


class Unfit(ValueError):
    """Its text holds no value."""


def is_supported(cls: type) -> bool:
    return issubclass(cls, Enum) or dataclasses.is_dataclass(cls) or is_model(cls) or _has_plain_fields(cls)


def _has_plain_fields(cls: type) -> bool:
    return is_named_tuple(cls) or issubclass(cls, msgspec.Struct)


def take_apart(value: Any) -> dict[str, Any]:
    cls = type(value)
    if isinstance(value, Flag):
        return {"value": value.value}
    if isinstance(value, Enum):
        if cls.__members__.get(value.name) is not value:
            raise Unfit("it is not one of the enum's declared members")
        return {"name": value.name}
    if dataclasses.is_dataclass(cls):
        object.__new__(cls)  # raises for one that extends list or the like, and holds more than its fields
        names = [field.name for field in dataclasses.fields(cls)]
        names += [name for name in getattr(value, "__dict__", ()) if _is_state(cls, name)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if _has_plain_fields(cls):
        return {name: getattr(value, name) for name in _field_names(cls)}
    if is_model(cls):
        state = {name: vars(value)[name] for name in cls.model_fields if name in vars(value)}
        hidden = {_EXTRA: value.model_extra, _PRIVATE: value.__pydantic_private__}
        return state | {_SET: sorted(value.model_fields_set)} | {key: part for key, part in hidden.items() if part}
    # A type that only Pydantic understands, such as HttpUrl, in a model's field.
    text = _type_adapter(cls).dump_json(value).decode()
    if rebuild(cls, {"json": text}) != value:
        raise Unfit("Pydantic does not read back the value that it writes")
    return {"json": text}


def rebuild(cls: Any, state: dict[str, Any]) -> object:
    if issubclass(cls, Flag):
        return cls(state["value"])
    if issubclass(cls, Enum):
        return cls[state["name"]]
    if dataclasses.is_dataclass(cls):
        return _rebuild_dataclass(cls, state)
    if is_model(cls):
        return _rebuild_model(cls, state)
    if is_named_tuple(cls):
        return _rebuild_named_tuple(cls, state)
    if issubclass(cls, msgspec.Struct):  # it can be made only by its constructor
        return cls(**{name: state[name] for name in _field_names(cls) if name in state})
    return _type_adapter(cls).validate_json(state["json"])


def _field_names(cls: Any) -> tuple[str, ...]:
    return tuple(cls._fields if is_named_tuple(cls) else cls.__struct_fields__)


def _rebuild_named_tuple(cls: Any, state: dict[str, Any]) -> object:
    fields = cls._field_defaults | state
    for name in cls._fields:
        if name not in fields:
            raise Unfit(f"the field {name!r} is missing and has no default")
    return cls._make(fields[name] for name in cls._fields)


def _is_state(cls: type, name: str) -> bool:
    """What __post_init__ added is part of the value; what a cached_property stored is not."""
    return not name.startswith("__") and not hasattr(type(inspect.getattr_static(cls, name, None)), "__get__")


def _rebuild_dataclass(cls: Any, state: dict[str, Any]) -> object:
    value = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name in state:
            object.__setattr__(value, field.name, state.pop(field.name))
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default_factory())
        elif field.init:
            raise Unfit(f"the field {field.name!r} is missing and has no default")
    if hasattr(value, "__dict__"):
        vars(value).update({name: part for name, part in state.items() if _is_state(cls, name)})
    return value


def _rebuild_model(cls: Any, state: dict[str, Any]) -> object:
    fields = {}
    for name, field in cls.model_fields.items():
        if name in state:
            fields[name] = state[name]
        elif field.is_required():
            raise Unfit(f"the field {name!r} is missing and has no default")
        else:
            fields[name] = field.get_default(call_default_factory=True, validated_data=fields)
    value = cls.__new__(cls)
    value.__setstate__(
        {
            "__dict__": fields,
            "__pydantic_fields_set__": set(state[_SET]),
            "__pydantic_extra__": state.get(_EXTRA, {} if cls.model_config.get("extra") == "allow" else None),
            "__pydantic_private__": state.get(_PRIVATE, {} if cls.__pydantic_post_init__ else None),
        }
    )
    return value


def _type_adapter(cls: type) -> Any:
    return import_module("pydantic").TypeAdapter(cls)
