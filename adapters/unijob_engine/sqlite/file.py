"""One connection to the SQLite file, shared safely between threads and processes."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from urllib.parse import quote

from unijob._fork import ClosedAtFork
from unijob.adapter import BackendURL
from unijob.errors import ConfigurationError
from unijob_engine.sqlite import task_table
from unijob_engine.sqlite.cursor import MOVING

_PATIENCE = 6.5  # with the store in the same file, a send still fails within 10 s
# SQLite's own waiting backs off until busier processes always win, so it is kept short and repeated.
_BUSY_TIMEOUT = 0.02

# Each ends with a statement that takes its lock, so that a busy file shows while the statements can still be repeated.
_SET_UP = ("pragma journal_mode = wal", "pragma synchronous = full", "select 1 from sqlite_master")
_BEGIN_READING = ("begin", "select 1 from task limit 0")
_BEGIN_WRITING = ("begin immediate",)

_SCHEMA = [
    *task_table.SCHEMA,
    "create table if not exists unijob_delayed (id integer primary key, queue text not null, due real not null,"
    " envelope blob not null)",
    "create index if not exists unijob_delayed_due on unijob_delayed (queue, due)",
    "create table if not exists unijob_leases (token text primary key, queue text not null, expiry real not null,"
    " priority real not null, data blob not null)",
    "create table if not exists unijob_crashes (digest text primary key, queue text not null, count integer not null)",
    "create table if not exists unijob_failed (id integer primary key autoincrement, queue text not null,"
    " record blob not null)",
    "create index if not exists unijob_failed_job on unijob_failed (substr(record, 1, 45))",  # up to the id
    "create index if not exists unijob_failed_queue on unijob_failed (queue)",
    MOVING,
]


class SqliteFile:
    def __init__(self, url: BackendURL) -> None:
        self._url = url
        self._translating = url.translating(sqlite3.Error, OSError)
        self.path = _path(url)
        self._connection: sqlite3.Connection | None = None
        self._synced = True
        self._guard = ClosedAtFork(self._close)

    def looking(self) -> AbstractContextManager[sqlite3.Connection]:
        """Like `reading`, but it makes no file, or a mistyped path would pass for a drained queue.

        A file that could not be made still fails.
        """
        can_be_made = os.access(self.path.parent, os.W_OK | os.X_OK)
        if self._connection or self.path.exists() or not can_be_made:
            return self.reading()
        empty = sqlite3.connect(":memory:")
        empty.executescript(";".join(_SCHEMA))
        return closing(empty)

    def reading(self) -> AbstractContextManager[sqlite3.Connection]:
        return self._transaction(_BEGIN_READING, self._synced)

    def writing(self, *, synced: bool = True) -> AbstractContextManager[sqlite3.Connection]:
        """`synced` is whether it is on the disk when it ends."""
        return self._transaction(_BEGIN_WRITING, synced)

    def write(self, statement: str, values: Sequence[object]) -> None:
        """Run one statement, which needs no transaction around it. It is on the disk when this returns."""
        deadline = time.monotonic() + _PATIENCE
        with self._translating:
            lock = self._guard.acquire(_PATIENCE)
            try:
                _insist(self._connected(deadline, synced=True), [statement], deadline, values)
            finally:
                lock.release()

    @contextmanager
    def _transaction(self, begin: Sequence[str], synced: bool) -> Iterator[sqlite3.Connection]:
        deadline = time.monotonic() + _PATIENCE
        with self._translating:
            lock = self._guard.acquire(_PATIENCE)
            try:
                connection = self._connected(deadline, synced=synced)
                _insist(connection, begin, deadline)
                with connection:
                    yield connection
            finally:
                lock.release()

    def _connected(self, deadline: float, *, synced: bool) -> sqlite3.Connection:
        if not self._connection:
            self._connection, self._synced = self._open(deadline), True
        if synced != self._synced:
            self._connection.execute(f"pragma synchronous = {'full' if synced else 'normal'}")
            self._synced = synced
        return self._connection

    def _open(self, deadline: float) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, timeout=_BUSY_TIMEOUT, isolation_level=None, check_same_thread=False)
        try:
            _insist(connection, _SET_UP, deadline)
            columns = {row[1] for row in connection.execute("pragma table_info(task)")}
            if columns and not {"queue", "data", "priority"} <= columns:
                raise ConfigurationError(
                    f"{self._url} has a table `task` that is not Huey's; give jobs their own file."
                )
            _insist(connection, ["begin", *_SCHEMA, "commit"], deadline)
        except BaseException:
            connection.close()
            raise
        return connection

    def _close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


def url_of(path: Path) -> str:
    """The file's URL, as SQLAlchemy takes it."""
    return f"sqlite:///{quote(str(path.absolute()))}"


def _insist(
    connection: sqlite3.Connection, statements: Sequence[str], deadline: float, values: Sequence[object] = ()
) -> None:
    """Run the statements, and again from the first for as long as another process has the file locked."""
    while True:
        try:
            for statement in statements:
                connection.execute(statement, values)
            return
        except sqlite3.OperationalError as error:
            connection.rollback()
            is_busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY  # the upper bits only say which kind
            if not is_busy or time.monotonic() > deadline:
                raise
            time.sleep(0.001)


def _path(url: BackendURL) -> Path:
    example = f"write {url.scheme}:///jobs.db for a relative path, or {url.scheme}:////var/jobs.db for an absolute one"
    if not url.location.startswith("/") or url.path == "/":
        raise ConfigurationError(f"{url} names no file; {example}.")
    if url.path == "/:memory:":
        raise ConfigurationError(f"A worker cannot reach {url}; use thread://, or {example}.")
    if url.query:
        raise ConfigurationError(f"{url} takes no options; remove what follows the ?.")
    # Absolute from here on, so that a later change of directory doesn't start a second queue.
    path = Path(url.path[1:]).expanduser().absolute()
    if not path.parent.is_dir():
        raise ConfigurationError(f"{url} is in the folder {path.parent}, which does not exist; create it.")
    return path
