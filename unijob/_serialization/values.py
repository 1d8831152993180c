"""Python values to JSON values and back, keeping their types.

What JSON lacks becomes `{"$": tag, "v": value}`. A dict that has a "$" key is written as pairs, so it stays a dict.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Coroutine, Iterable
from inspect import iscoroutine
from math import isfinite
from typing import Any

from unijob._runtime import runtime
from unijob._serialization import objects, registered, scalars
from unijob._serialization.annotated import AnnotatedClasses, label
from unijob.errors import SerializationError

MAX_DEPTH = 100
_TAG = "$"
_SAFE_INTEGERS = range(-(2**63), 2**63)


class Refused(Exception):
    """A value cannot make the trip. `path` leads to it, innermost step first."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.path: list[str] = []

    def explain(self, root: str) -> SerializationError:
        path = "".join(reversed(self.path))
        return SerializationError(f"{root}{path if len(path) < 120 else f'{path[:80]}...{path[-30:]}'} {self}.")


class TooLarge(Exception):
    pass


class Encoder:
    """Encodes the arguments of one call, and gives up as soon as they cannot fit into `room` bytes."""

    def __init__(self, room: int) -> None:
        self._room = room

    def encode(self, value: Any, named: AnnotatedClasses, depth: int = 0) -> object:
        cls = type(value)
        self._room -= 1
        if cls is str or cls is bytes:
            self._room -= len(value)
        if self._room < 0:
            raise TooLarge
        if _is_plain(value, cls):
            return value
        if cls in scalars.DUMP:
            tag, dump = scalars.DUMP[cls]
            try:
                data = dump(value)
            except ValueError as error:
                raise Refused(f"cannot be sent: {error}") from error
            return {_TAG: tag, "v": self.encode(data, named) if tag.endswith("path") else data}
        if depth >= MAX_DEPTH:
            raise Refused(f"is nested more than {MAX_DEPTH} levels deep, or contains itself; flatten it")
        if cls is dict:
            return self._dict(value, named, depth + 1, "[item {position}]")
        if cls in scalars.BUILT_IN:
            items = [self._at("[{position}]", index, None, item, named, depth + 1) for index, item in enumerate(value)]
            if cls is set or cls is frozenset:  # in a fixed order, so that equal values are equal when encoded
                items.sort(key=repr)
            return items if cls is list else {_TAG: cls.__name__, "v": items}
        return self._instance(value, named, depth + 1)

    def _dict(self, value: dict[Any, Any], named: AnnotatedClasses, depth: int, step: str) -> object:
        pairs = [
            [self._at(" (in a key)", n, key, key, named, depth), self._at(step, n, key, item, named, depth)]
            for n, (key, item) in enumerate(value.items())
        ]
        if all(type(key) is str and key != _TAG for key, _ in pairs):
            return dict(pairs)  # type: ignore[arg-type]
        return {_TAG: "dict", "v": pairs}

    def _special_dict(self, value: Any, named: AnnotatedClasses, depth: int) -> object:
        items = self._dict(value, named, depth, "[item {position}]")
        if type(value) is OrderedDict:
            return {_TAG: "ordereddict", "v": items}
        for name, factory in _FACTORIES.items():
            if value.default_factory is factory:
                return {_TAG: "defaultdict", "v": [name, items]}
        if defaultdict in named.classes:
            raise Refused("is a defaultdict whose factory cannot be sent; use a built-in one, or annotate it as a dict")
        return items

    def _instance(self, value: object, named: AnnotatedClasses, depth: int) -> object:
        cls = type(value)
        custom = registered.find(value)
        if not custom and (cls is OrderedDict or cls is defaultdict):
            return self._special_dict(value, named, depth)
        if not custom and not _may_build(cls, named):
            if convert := registered.find_plain(value):
                return self.encode(convert(value), named, depth)
            raise Refused(_why_not(cls, named))
        try:
            state: Any = custom.encode(value) if custom else objects.take_apart(value)
        except Exception as error:
            if not custom:
                raise Refused(f"is a {cls.__qualname__} that cannot be encoded: {_without_values(error)}") from None
            raise Refused(f"is a {cls.__qualname__} that cannot be encoded: {type(error).__name__}: {error}") from error
        if custom:
            return {_TAG: "registered", "t": custom.name, "v": self.encode(state, named, depth)}
        return {_TAG: "object", "t": label(cls), "v": self._dict(state, named, depth, ".{key}")}

    def _at(self, step: str, position: int, key: object, value: object, named: AnnotatedClasses, depth: int) -> object:
        try:
            return self.encode(value, named, depth)
        except Refused as refused:
            refused.path.append(step.format(position=position, key=key))
            raise


class NotLoaded(BaseException):
    """A registered type's `decode` is async. Await it, and decode again with the same `loaded`."""

    def __init__(self, loading: Coroutine[Any, Any, Any], loaded: dict[int, Any], key: int) -> None:
        self._loading, self._loaded, self._key = loading, loaded, key

    async def load(self) -> None:
        self._loaded[self._key] = await self._loading

    def abandon(self) -> None:
        self._loading.close()


def decode(data: Any, named: AnnotatedClasses, loaded: dict[int, Any] | None = None) -> Any:
    """Rebuild a value. What a registered type's `decode` raises passes through, for the job's rules to judge."""
    if type(data) is list:
        return [decode(item, named, loaded) for item in data]
    if type(data) is not dict:
        return data
    if _TAG not in data:
        return {key: decode(item, named, loaded) for key, item in data.items()}
    if loaded and id(data) in loaded:
        return loaded[id(data)]
    tag, name, inner = str(data[_TAG]), str(data.get("t")), decode(data.get("v"), named, loaded)
    if tag == "registered":
        return _load(name, inner, loaded, id(data))
    if tag == "object":
        cls = named.find(name)
        if cls is None or not _may_build(cls, named):
            raise Refused(f"is a {name!r}, which the parameter's annotation does not name on this worker")
    try:
        if tag == "object":
            return objects.rebuild(cls, inner)
        return _BUILD[tag](inner)
    except Exception as error:
        what = name if tag == "object" else tag
        raise Refused(f"cannot be rebuilt as {what!r}: {_without_values(error)}") from None


def _without_values(error: Exception) -> str:
    """Others' errors quote the value that they reject, and no argument may reach a log."""
    return str(error) if isinstance(error, objects.Unfit) else type(error).__name__


def _load(name: str, inner: object, loaded: dict[int, Any] | None, key: int) -> Any:
    if name not in runtime[registered.Types].by_name:
        raise Refused(f"has the type {name!r}, which this worker lacks; call register_type in a module it loads")
    value = runtime[registered.Types].by_name[name].decode(inner)
    if iscoroutine(value):
        if loaded is None:
            value.close()
            raise Refused(f"has the type {name!r}, whose decode is async; that works only for arguments")
        raise NotLoaded(value, loaded, key)
    if loaded is not None:
        loaded[key] = value
    return value


_FACTORIES: dict[str | None, Any] = {
    None: None,
    **{cls.__name__: cls for cls in (bool, dict, float, int, list, set, str)},
}
_BUILD = {
    "dict": dict,
    "ordereddict": OrderedDict,
    "defaultdict": lambda data: defaultdict(_FACTORIES[data[0]], data[1]),
    **scalars.COLLECTIONS,
    **scalars.LOAD,
}


def all_small(given: Iterable[Any]) -> bool:
    """Whether they are all short, and JSON as they stand. Most calls' arguments are, and need no further look."""
    for value in given:
        cls = type(value)
        if cls is int:
            if not -(2**63) <= value < 2**63:
                return False
        elif not ((cls is str and len(value) < 200 and value.isascii()) or value is None or cls is bool):
            return False
    return True


def _is_plain(value: Any, cls: type) -> bool:
    if cls is str:
        return bool(value.isascii() or value.encode(errors="ignore") == value.encode(errors="surrogatepass"))
    if cls is int:
        return value in _SAFE_INTEGERS
    if cls is float:
        return isfinite(value)
    return value is None or cls is bool


def _may_build(cls: type, named: AnnotatedClasses) -> bool:
    return cls in named.classes and (named.classes[cls] or objects.is_supported(cls))


def _why_not(cls: type, named: AnnotatedClasses) -> str:
    found = f"is of the type {cls.__qualname__}"
    if objects.is_supported(cls):
        missing = ", ".join(sorted(named.unresolved))
        hint = f" ({missing} cannot be resolved when the program runs; import it at module level)" if missing else ""
        return f"{found}, which the parameter's annotation does not name{hint}; name it there, or use register_type"
    base = next(
        (base for base in cls.__mro__ if base in scalars.BUILT_IN or base in runtime[registered.Types].by_class), None
    )
    if base:
        return f"{found}, a subclass that would arrive as a {base.__qualname__}; convert it, or use register_type"
    return f"{found}, which unijob cannot encode; pass plain data, or use register_type"
