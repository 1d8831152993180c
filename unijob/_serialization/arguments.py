"""One function's arguments: checked against its signature, encoded, and loaded again."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from types import FunctionType
from typing import Any

import msgspec

from unijob._real_time import real_datetime
from unijob._serialization import registered, values
from unijob._serialization.annotated import AnnotatedClasses, signature_of
from unijob.errors import InvalidArguments, SerializationError

_Parameter = inspect.Parameter
_UNANNOTATED = AnnotatedClasses()
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
_MOST_SHAPES = 100
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(tuple[list[Any], dict[str, Any]]).decode


def too_large(job: str, max_size: int) -> SerializationError:
    return SerializationError(
        f"{job}: the message would be larger than {max_size:,} bytes. "
        "Pass a key or a path instead of the data, or raise configure(max_size=...)."
    )


class ArgumentCodec:
    def __init__(self, job: str, function: Callable[..., object]) -> None:
        self._job = job
        self.signature, names = signature_of(function)
        parameters = self.signature.parameters.values()
        self._hints = [(each.annotation, names) for each in parameters]
        self._wrapper = _wrappers_signature(function)
        # A wrapper may inject arguments, which shifts the others.
        self._any = AnnotatedClasses(*self._hints) if self._wrapper else None
        self._named = {each.name: self._any or AnnotatedClasses((each.annotation, names)) for each in parameters}
        self._positional = [each.name for each in parameters if each.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
        self._keywords = {
            each.name for each in parameters if each.kind in (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)
        }
        self._fitting: set[tuple[object, ...]] = set()
        self._returned = AnnotatedClasses((self.signature.return_annotation, names))
        self._star = {each.kind: each.name for each in parameters}

    def encode(self, args: Sequence[Any], kwargs: dict[str, Any], max_size: int) -> msgspec.Raw:
        shape = (len(args), *kwargs)  # binding is slow, and only this decides whether a call fits
        if shape not in self._fitting:
            self._require_fit(args, kwargs)
            if len(self._fitting) < _MOST_SHAPES:
                self._fitting.add(shape)
        if values.all_small(args) and (not kwargs or values.all_small([*kwargs, *kwargs.values()])):
            return msgspec.Raw(_encode((args, kwargs)))
        try:
            return msgspec.Raw(msgspec.json.encode(self._convert(values.Encoder(max_size).encode, args, kwargs)))
        except values.TooLarge:
            raise too_large(self._job, max_size) from None
        except UnicodeEncodeError as error:
            raise SerializationError(f"{self._job}: a name in the arguments is not valid Unicode.") from error

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        """Match a call to the parameters that it is most likely meant for. Raises TypeError."""
        try:
            return self.signature.bind(*args, **kwargs)
        except TypeError:
            if self._wrapper is None:
                raise
        own = [each for each in self._wrapper.parameters.values() if each.kind not in _VARIADIC]
        if any(each.kind != _Parameter.KEYWORD_ONLY for each in own):
            return self._wrapper.bind(*args, **kwargs)
        names = {each.name for each in own}
        if kwargs.keys() & names:  # the wrapper takes those for itself
            return self.bind(args, {name: value for name, value in kwargs.items() if name not in names})
        parameters = list(self.signature.parameters.values())
        for injected in range(1, len(self._positional) + 1):
            with suppress(TypeError):
                return self.signature.replace(parameters=parameters[injected:]).bind(*args, **kwargs)
        return self.signature.bind_partial(*args, **kwargs)

    def _require_fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        try:
            self.bind(args, kwargs)
        except TypeError as error:
            hint = " Options go in .using(...)." if _MISPLACED & (kwargs.keys() - self._keywords) else ""
            parameters = ", ".join(self._named)
            raise InvalidArguments(f"{self._job}({parameters}): {error}.{hint}") from None

    def decode(self, encoded: msgspec.Raw) -> tuple[list[Any], dict[str, Any]]:
        return self.load(encoded)()

    def load(self, encoded: msgspec.Raw) -> Callable[[], tuple[list[Any], dict[str, Any]]]:
        """A function that gives the arguments. After a `NotLoaded` has been awaited, call it again."""
        plain = self.as_json(encoded)
        if values.all_small(plain[0]) and values.all_small(plain[1].values()):
            return lambda: plain
        return partial(self._convert, partial(values.decode, loaded={}), *plain)

    def as_json(self, encoded: msgspec.Raw) -> tuple[list[Any], dict[str, Any]]:
        try:
            return _decode(encoded)
        except msgspec.DecodeError as error:
            raise SerializationError(f"{self._job}: its arguments cannot be read ({error}).") from error

    def encode_result(self, value: object, max_size: int) -> str:
        return self._encode_one("the returned value", value, self._returned, max_size).decode()

    def decode_result(self, encoded: str, *others: "ArgumentCodec") -> Any:
        """`others` are those of further jobs whose values it may hold."""
        named = AnnotatedClasses(*(hint for each in (self, *others) for hint in each._returned.annotations))
        try:
            return values.decode(msgspec.json.decode(encoded), named if others else self._returned)
        except values.Refused as refused:
            raise refused.explain(f"{self._job}: the returned value") from refused.__cause__

    def digest(self, key: object, max_size: int) -> str:
        """The same in every process for equal keys of a limit, a rate or a debounce."""
        from hashlib import sha256

        hints = list(self._hints)
        if not registered.find_plain(key):  # a key may be of a class that no annotation names
            hints.append((type(key), {}))
        named = AnnotatedClasses(*hints)
        return sha256(self._encode_one("the key", _canonical(key), named, max_size, "sorted")).hexdigest()[:32]

    def _encode_one(self, what: str, value: object, named: AnnotatedClasses, max_size: int, order: Any = None) -> bytes:
        try:
            return msgspec.json.encode(values.Encoder(max_size).encode(value, named), order=order)
        except values.TooLarge:
            raise too_large(f"{self._job}, {what}", max_size) from None
        except values.Refused as refused:
            raise refused.explain(f"{self._job}: {what}") from refused.__cause__

    def _convert(
        self, convert: Callable[[Any, AnnotatedClasses], Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        def one(parameter: str, shown: str, value: object) -> object:
            try:
                return convert(value, self._named.get(parameter, self._any or _UNANNOTATED))
            except values.Refused as refused:
                raise refused.explain(f"{self._job}: the argument {shown}") from refused.__cause__

        rest, others = self._star.get(_Parameter.VAR_POSITIONAL, ""), self._star.get(_Parameter.VAR_KEYWORD, "")
        positional = [one(name, name, value) for name, value in zip(self._positional, args, strict=False)]
        positional += [one(rest, f"{rest}[{n}]", value) for n, value in enumerate(args[len(positional) :])]
        return positional, {
            name: one(name, name, value) if name in self._keywords else one(others, f"{others}[item {n}]", value)
            for n, (name, value) in enumerate(kwargs.items())
        }


_MISPLACED = frozenset({"wait", "wait_until", "queue", "priority", "timeout"})


def _wrappers_signature(function: Callable[..., object]) -> inspect.Signature | None:
    """What a `functools.wraps` wrapper itself takes, unless it states a signature."""
    if not (inspect.isfunction(function) and hasattr(function, "__wrapped__")) or hasattr(function, "__signature__"):
        return None
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return inspect.signature(bare)


def _canonical(key: Any) -> object:
    """One spelling for numbers and instants that are equal."""
    if type(key) in (tuple, list):
        return [_canonical(part) for part in key]
    if isinstance(key, datetime) and key.utcoffset() is not None:
        return real_datetime(key.astimezone(UTC))
    if type(key) in (float, Decimal) and math.isfinite(key):
        return int(key) if key == int(key) else key.as_integer_ratio()
    return key
