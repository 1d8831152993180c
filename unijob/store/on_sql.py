"""The store in a SQL database, through SQLAlchemy."""

import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.exc import DBAPIError, IntegrityError, SQLAlchemyError

from unijob._seam.url import BackendURL
from unijob.errors import ConfigurationError, StoreError
from unijob.store.base import Store

_SWEEP_EVERY = 60.0
_NEVER = 1e15
_PATIENCE = {"sqlite": {"timeout": 8}, "postgresql+psycopg": {"connect_timeout": 3}}

_schema = sql.MetaData()
_records = sql.Table(
    "unijob_store",
    _schema,
    sql.Column("name", sql.String(255), primary_key=True),
    sql.Column("value", sql.LargeBinary(2**32 - 1), nullable=False),
    sql.Column("expiry", sql.Double, nullable=False, index=True),
)
_lines = sql.Table(
    "unijob_lines",
    _schema,
    sql.Column("name", sql.String(255), primary_key=True),
    sql.Column("entry", sql.String(128), primary_key=True),
    sql.Column("data", sql.LargeBinary(2**32 - 1), nullable=False),
)


class SqlStore(Store):
    def __init__(self, url: BackendURL, namespace: str) -> None:
        self.name = str(url)
        self._url, self._start = url, f"{namespace}:"
        self._engine = _engine(url)
        self._next_sweep = 0.0
        _engines.add(self._engine)

    def _create(self) -> None:
        with self._talking() as db:
            for _ in _schema.tables:  # another process may be first, for each of them
                with suppress(DBAPIError):
                    return _schema.create_all(db)
            return _schema.create_all(db)

    def peek(self, key: str) -> bytes | None:
        alive = _records.c.name == self._start + key, _records.c.expiry > time.time()
        with self._talking() as db:
            value: bytes | None = db.scalar(sql.select(_records.c.value).where(*alive))
        return value

    def _swap(self, key: str, old: bytes | None, new: bytes, seconds: float | None) -> bool:
        now, name = time.time(), self._start + key
        row = {"value": new, "expiry": _NEVER if seconds is None else now + seconds}
        replaced = _records.c.expiry <= now if old is None else _records.c.value == old
        with self._talking() as db:
            if now > self._next_sweep:
                self._next_sweep = now + _SWEEP_EVERY
                db.execute(_records.delete().where(_records.c.expiry <= now))
            if db.execute(_records.update().where(_records.c.name == name, replaced).values(row)).rowcount:
                return True
            if old is None:
                with suppress(IntegrityError):
                    return bool(db.execute(_records.insert().values(name=name, **row)))
            return False

    def join(self, line: str, entry: str, data: bytes) -> None:
        with self._talking() as db:
            db.execute(_lines.insert().values(name=self._start + line, entry=entry, data=data))

    def heads(self, line: str, most: int) -> list[tuple[str, bytes]]:
        query = sql.select(_lines.c.entry, _lines.c.data).where(_lines.c.name == self._start + line)
        with self._talking() as db:
            return [(entry, data) for entry, data in db.execute(query.order_by(_lines.c.entry).limit(most))]

    def leave(self, line: str, entry: str) -> None:
        with self._talking() as db:
            db.execute(_lines.delete().where(_lines.c.name == self._start + line, _lines.c.entry == entry))

    def in_lines(self) -> int:
        self.vet()
        with self._talking() as db:
            return int(db.scalar(sql.select(sql.func.count()).where(self._ours(_lines))) or 0)

    def destroy(self) -> None:
        self.vet()
        with self._talking() as db:
            for table in (_records, _lines):
                db.execute(table.delete().where(self._ours(table)))

    def _ours(self, table: sql.Table) -> Any:
        return sql.func.substr(table.c.name, 1, len(self._start)) == self._start

    @contextmanager
    def _talking(self) -> Iterator[sql.Connection]:
        with self._url.translating(SQLAlchemyError, OSError, into=StoreError), self._engine.connect() as connection:
            yield connection


def _engine(given: BackendURL) -> sql.Engine:
    try:
        url = sql.make_url(f"{given.scheme}://{given.location}")
        kind = f"{url.get_backend_name()}+{url.get_driver_name()}"
        if url.get_dialect().is_async:
            raise ConfigurationError(f"store={given} names an async driver; use a plain one.")
        if url.get_backend_name() == "sqlite":
            if given.path in ("", "/", "/:memory:"):
                raise ConfigurationError(f"A worker cannot reach store={given}; name a file: sqlite:///store.db")
            file = Path(given.path[1:]).expanduser().absolute()
            if not file.parent.is_dir():
                raise ConfigurationError(f"store={given} is in the folder {file.parent}, which does not exist.")
            kind, url = "sqlite", url.set(database=str(file))
        patience = {name: value for name, value in _PATIENCE.get(kind, {}).items() if name not in url.query}
        return sql.create_engine(
            url,
            connect_args=patience,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            pool_pre_ping=kind != "sqlite",
            max_overflow=-1,
        )
    except ConfigurationError:
        raise
    except (SQLAlchemyError, ImportError, ValueError) as error:
        raise ConfigurationError(
            f"store={given} cannot be used ({given.scrub(str(error))}). "
            "Give redis://..., or a SQLAlchemy URL whose driver is installed, such as postgresql+psycopg://..."
        ) from None


# A connection that a fork inherits is shared with the parent, and on SQLite loses its writes.
_engines: weakref.WeakSet[sql.Engine] = weakref.WeakSet()


def _dispose(*, close: bool) -> None:
    for engine in list(_engines):
        engine.dispose(close=close)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _dispose(close=True), after_in_child=lambda: _dispose(close=False))
