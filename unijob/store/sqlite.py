"""The store in a SQLite file. It has the tables of `sql.py`, and needs no SQLAlchemy."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from unijob._adapter.url import BackendURL
from unijob._fork import ClosedAtFork
from unijob.errors import ConfigurationError, StoreError
from unijob.store.base import HELD, Store, in_batches
from unijob.store.presence import FilePresence

_PATIENCE = 3.0  # a send that waits for the store and then for its broker still fails within 10 s
_SWEEP_EVERY = 60.0
_NEVER = 1e15
_SCHEMA = """
create table if not exists unijob_store (
    name varchar(255) not null primary key, value blob not null, expiry double not null);
create index if not exists ix_unijob_store_expiry on unijob_store (expiry);
create table if not exists unijob_lines (
    name varchar(255) not null, entry varchar(128) not null, data blob not null, primary key (name, entry))"""
_OURS = "substr(name, 1, length(?1)) = ?1"


class SqliteStore(Store):
    def __init__(self, url: BackendURL, namespace: str) -> None:
        self.name, self._start = str(url), f"{namespace}:"
        if url.path in ("", "/", "/:memory:"):
            raise ConfigurationError(f"A worker cannot reach store={url}; name a file: sqlite:///store.db")
        self._path = Path(url.path[1:]).expanduser().absolute()
        self.presence = FilePresence(self._path)
        if not self._path.parent.is_dir():
            raise ConfigurationError(f"store={url} is in the folder {self._path.parent}, which does not exist.")
        timeout = url.query.get("timeout", str(_PATIENCE))
        if url.query.keys() - {"timeout"} or not timeout.replace(".", "", 1).isdecimal():
            raise ConfigurationError(f"store={url} cannot be used: its only option is timeout, in seconds.")
        self._patience = float(timeout)
        self._translating = url.translating(sqlite3.Error, OSError, into=StoreError)
        self._connection: sqlite3.Connection | None = None
        self._guard, self._thread = ClosedAtFork(self._close), threading.local()
        self._synced, self._next_sweep = True, 0.0

    def peek(self, key: str) -> bytes | None:
        rows = self._run("select value from unijob_store where name = ? and expiry > ?", self._start + key, time.time())
        return rows[0][0] if rows else None

    def _swap(self, key: str, old: bytes | None, new: bytes, seconds: float | None) -> bool:
        now, name = time.time(), self._start + key
        if time.monotonic() > self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_EVERY
            self._run("delete from unijob_store where expiry <= ?", now)
        if seconds == 0:
            return self._changes("delete from unijob_store where name = ? and value = ?", name, old)
        row = name, new, _NEVER if seconds is None else now + seconds
        if old is not None:
            return self._changes(
                "update unijob_store set value = ?2, expiry = ?3 where name = ?1 and value = ?4", *row, old
            )
        expired = "on conflict (name) do update set value = ?2, expiry = ?3 where expiry <= ?4"
        return self._changes(f"insert into unijob_store values (?1, ?2, ?3) {expired}", *row, now)

    def add_entry(self, name: str, entry: str, data: bytes) -> None:
        self._run("insert into unijob_lines values (?, ?, ?)", self._start + name, entry, data)

    def add_entries(self, name: str, entries: Mapping[str, bytes]) -> None:
        for batch in in_batches(entries):
            rows = ", ".join(["(?, ?, ?)"] * len(batch))
            values = (part for entry in batch for part in (self._start + name, *entry))
            self._run(f"insert or ignore into unijob_lines values {rows}", *values)

    def remove_map(self, name: str) -> None:
        self._run("delete from unijob_lines where name = ?", self._start + name)

    def first_entries(self, name: str, most: int, after: str = "") -> list[tuple[str, bytes]]:
        query = "select entry, data from unijob_lines where name = ? and entry > ? order by entry limit ?"
        return self._run(query, self._start + name, after, most)

    def remove_entry(self, name: str, entry: str) -> None:
        self._run("delete from unijob_lines where name = ? and entry = ?", self._start + name, entry)

    def count_entries(self, name: str | None = None) -> int:
        self.vet()
        which = "name = ?1" if name else f"{_OURS} and name not like '%:{HELD}%'"
        return int(self._run(f"select count(*) from unijob_lines where {which}", self._start + (name or ""))[0][0])

    def map_names(self) -> list[str]:
        self.vet()
        query = f"select distinct name from unijob_lines where {_OURS} and name not like '%:{HELD}%' order by name"
        return [name.removeprefix(self._start) for (name,) in self._run(query, self._start)]

    def exists(self) -> bool:
        return self._path.exists()

    def destroy(self) -> None:
        self.vet()
        for table in ("unijob_store", "unijob_lines"):
            self._run(f"delete from {table} where {_OURS}", self._start)

    @contextmanager
    def unsynced(self) -> Iterator[None]:
        self._thread.unsynced = True
        try:
            yield
        finally:
            self._thread.unsynced = False

    def _create(self) -> None:
        for statement in _SCHEMA.split(";"):
            self._run(statement)

    def _run(self, statement: str, *values: object) -> list[Any]:
        return self._execute(statement, values)[0]

    def _changes(self, statement: str, *values: object) -> bool:
        return self._execute(statement, values)[1] > 0

    def _execute(self, statement: str, values: tuple[object, ...]) -> tuple[list[Any], int]:
        give_up, synced = time.monotonic() + self._patience, not getattr(self._thread, "unsynced", False)
        with self._translating, self._guard.using(self._patience):
            if not self._connection:
                # SQLite's own waiting backs off until busier processes always win, so it is kept short and repeated.
                self._connection = sqlite3.connect(
                    self._path, timeout=0.02, isolation_level=None, check_same_thread=False
                )
                self._synced = True
            while True:
                try:
                    if synced != self._synced:
                        self._connection.execute(f"pragma synchronous = {'full' if synced else 'normal'}")
                        self._synced = synced
                    cursor = self._connection.execute(statement, values)
                    return cursor.fetchall(), cursor.rowcount
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                        raise
                    time.sleep(0.001)

    def _close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
