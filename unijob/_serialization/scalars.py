"""Standard values that JSON lacks, each as a tag and a plain JSON value."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from unijob._real_time import Real
from unijob._serialization.parked import Failure
from unijob._serialization.previous import PREVIOUS, Previous

Clocked = TypeVar("Clocked", datetime, time)


def _dump_zone(zone: tzinfo | None) -> object:
    if zone is None:
        return None
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    offset = zone.utcoffset(None)
    if offset is None:
        raise ValueError(f"its zone, a {type(zone).__name__}, cannot be rebuilt; use zoneinfo.ZoneInfo")
    name = zone.tzname(None)
    return [offset.total_seconds(), None if name == timezone(offset).tzname(None) else name]


def _load_zone(data: Any) -> tzinfo | None:
    if data is None:
        return None
    if isinstance(data, str):
        return ZoneInfo(data)
    offset, name = timedelta(seconds=data[0]), data[1]
    return timezone(offset) if name is None else timezone(offset, name)


def _dump_clocked(value: datetime | time) -> object:
    return [value.replace(tzinfo=None).isoformat(), _dump_zone(value.tzinfo), value.fold]


def _load_clocked(cls: type[Clocked], data: Any) -> Clocked:
    return cls.fromisoformat(data[0]).replace(tzinfo=_load_zone(data[1]), fold=data[2])


def _dump_bytes(value: bytes) -> str:
    return b64encode(value).decode()


def _load_bytes(data: str) -> bytes:
    return b64decode(data, validate=True)


# int, float and str are here for the values that JSON would damage: huge, not finite, or with lone surrogates.
_LEAVES: list[tuple[type, str, Callable[[Any], object], Callable[[Any], object]]] = [
    (int, "int", hex, lambda data: int(data, 16)),
    (float, "float", repr, float),
    (
        str,
        "str",
        lambda value: _dump_bytes(value.encode(errors="surrogatepass")),
        lambda data: _load_bytes(data).decode(errors="surrogatepass"),
    ),
    (bytes, "bytes", _dump_bytes, _load_bytes),
    (Decimal, "decimal", str, Decimal),
    (UUID, "uuid", str, UUID),
    (type(Path()), "path", str, Path),
    (PurePosixPath, "posixpath", str, PurePosixPath),
    (PureWindowsPath, "windowspath", str, PureWindowsPath),
    (Real.date, "date", Real.date.isoformat, Real.date.fromisoformat),
    (time, "time", _dump_clocked, lambda data: _load_clocked(time, data)),
    (Real.datetime, "datetime", _dump_clocked, lambda data: _load_clocked(Real.datetime, data)),
    (timedelta, "timedelta", lambda value: [value.days, value.seconds, value.microseconds], lambda d: timedelta(*d)),
    (Failure, "failure", lambda it: [it.type, it.message, it.traceback, it.path], lambda data: Failure(*data)),
    (Previous, "previous", lambda value: None, lambda data: PREVIOUS),
]

DUMP = {cls: (tag, dump) for cls, tag, dump, _ in _LEAVES}
LOAD = {tag: load for _, tag, _, load in _LEAVES}
COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
BUILT_IN = frozenset({type(None), bool, list, dict, *COLLECTIONS.values(), *DUMP})
