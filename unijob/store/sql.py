"""The store in a SQL database, through SQLAlchemy."""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import sqlalchemy as sql
from sqlalchemy.exc import DBAPIError, IntegrityError

from unijob._adapter.url import BackendURL
from unijob.store.base import HELD, Store, in_batches
from unijob.store.database import Database
from unijob.store.presence import SqlPresence

_SWEEP_EVERY = 60.0
_NEVER = 1e15

_schema = sql.MetaData()
_records = sql.Table(
    "unijob_store",
    _schema,
    sql.Column("name", sql.String(255), primary_key=True),
    sql.Column("value", sql.LargeBinary(2**32 - 1), nullable=False),
    sql.Column("expiry", sql.Double, nullable=False, index=True),
)
_maps = sql.Table(
    "unijob_lines",
    _schema,
    sql.Column("name", sql.String(255), primary_key=True),
    sql.Column("entry", sql.String(128), primary_key=True),
    sql.Column("data", sql.LargeBinary(2**32 - 1), nullable=False),
)


class SqlStore(Store):
    def __init__(self, url: BackendURL, namespace: str) -> None:
        self.name = str(url)
        self._start = f"{namespace}:"
        self._database = Database(url)
        self.presence = SqlPresence(self._database.dialect, self._database.run)
        self._next_sweep = 0.0

    def _create(self) -> None:
        def create(db: sql.Connection) -> None:
            for _ in _schema.tables:  # another process may be first, for each of them
                with suppress(DBAPIError):
                    _schema.create_all(db)
                    return
            _schema.create_all(db)

        self._database.run(create)

    def _server_time(self) -> float | None:
        if self._database.dialect != "postgresql":
            return None
        return float(self._scalar(sql.select(sql.extract("epoch", sql.func.now()))))

    def peek(self, key: str) -> bytes | None:
        alive = _records.c.name == self._start + key, _records.c.expiry > time.time() + self.skew
        value: bytes | None = self._scalar(sql.select(_records.c.value).where(*alive))
        return value

    def _swap(self, key: str, old: bytes | None, new: bytes, seconds: float | None) -> bool:
        now, name = time.time() + self.skew, self._start + key
        if seconds == 0:
            delete = _records.delete().where(_records.c.name == name, _records.c.value == old)
            return self._database.run(lambda db: db.execute(delete).rowcount > 0)
        row = {"value": new, "expiry": _NEVER if seconds is None else now + seconds}
        replaced = _records.c.expiry <= now if old is None else _records.c.value == old

        def swap(db: sql.Connection) -> bool:
            if seconds is not None and time.monotonic() > self._next_sweep:
                self._next_sweep = time.monotonic() + _SWEEP_EVERY
                db.execute(_records.delete().where(_records.c.expiry <= now))
            if db.execute(_records.update().where(_records.c.name == name, replaced).values(row)).rowcount:
                return True
            if old is None:
                with suppress(IntegrityError):
                    return bool(db.execute(_records.insert().values(name=name, **row)))
            return False

        return self._database.run(swap)

    def add_entry(self, name: str, entry: str, data: bytes) -> None:
        self._execute(_maps.insert().values(name=self._start + name, entry=entry, data=data))

    def add_entries(self, name: str, entries: Mapping[str, bytes]) -> None:
        def add(rows: list[dict[str, Any]], db: sql.Connection) -> None:
            try:
                db.execute(_maps.insert().values(rows))
            except IntegrityError:
                if len(rows) == 1:  # it is there already
                    return
                for row in rows:
                    add([row], db)

        for batch in in_batches(entries):
            rows = [{"name": self._start + name, "entry": entry, "data": data} for entry, data in batch]
            self._database.run(partial(add, rows))

    def remove_map(self, name: str) -> None:
        self._execute(_maps.delete().where(_maps.c.name == self._start + name))

    def first_entries(self, name: str, most: int, after: str = "") -> list[tuple[str, bytes]]:
        query = sql.select(_maps.c.entry, _maps.c.data).where(_maps.c.name == self._start + name)
        query = query.where(_maps.c.entry > after)
        rows = self._database.run(lambda db: db.execute(query.order_by(_maps.c.entry).limit(most)).all())
        return [(entry, data) for entry, data in rows]

    def remove_entry(self, name: str, entry: str) -> None:
        self._execute(_maps.delete().where(_maps.c.name == self._start + name, _maps.c.entry == entry))

    def count_entries(self, name: str | None = None) -> int:
        self.vet()
        which = _maps.c.name == self._start + name if name else self._not_held()
        return int(self._scalar(sql.select(sql.func.count()).where(which)) or 0)

    def map_names(self) -> list[str]:
        self.vet()
        query = sql.select(_maps.c.name).distinct().where(self._not_held()).order_by(_maps.c.name)
        names = self._database.run(lambda db: db.scalars(query).all())
        return [name.removeprefix(self._start) for name in names]

    def destroy(self) -> None:
        self.vet()
        for table in (_records, _maps):
            self._execute(table.delete().where(self._ours(table)))

    def _not_held(self) -> Any:
        return self._ours(_maps) & ~_maps.c.name.contains(f":{HELD}")

    def _ours(self, table: sql.Table) -> Any:
        return sql.func.substr(table.c.name, 1, len(self._start)) == self._start

    def _execute(self, statement: sql.Executable) -> None:
        self._database.run(lambda db: db.execute(statement).close())

    def _scalar(self, query: sql.Executable) -> Any:
        return self._database.run(lambda db: db.scalar(query))
