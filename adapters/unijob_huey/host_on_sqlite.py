"""A host's Huey on SQLite."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huey import Huey

from unijob._fork import ClosedAtFork
from unijob.adapter import Waiting
from unijob_engine import cursors
from unijob_engine.cursors import MessageCursor
from unijob_engine.sqlite import file
from unijob_engine.sqlite.cursor import SqlCursor, aside
from unijob_huey.host import FAILED, HALF_A_STEP, HostOnAnyStorage


class HostOnSqlite(HostOnAnyStorage):
    def __init__(self, huey: Huey, task: Any) -> None:
        super().__init__(huey, task)
        self._guard = ClosedAtFork(self._close_file)

    def store(self) -> str | None:
        return file.url_of(Path(self._huey.storage.filename))

    def place(self) -> Hashable:
        storage = self._huey.storage
        return Path(storage.filename).resolve(), storage.name

    def _enqueue(self, task: Any) -> None:
        with self._guard.using():
            self._huey.enqueue(task)

    def _push_to_front(self, storage: Any, data: bytes, priority: Any) -> None:
        storage.enqueue(data, priority + HALF_A_STEP)

    def _count_due_later(self) -> int:
        return cursors.due_later(self._cursors())

    def _count_set_aside(self) -> int:
        with self._transaction() as db:
            return len(aside(db, self._huey.storage.name))

    def _failed_keys(self) -> Iterator[str]:
        query = "select key from kv where queue = ? and key glob ?"
        with self._storage() as storage, storage.db() as db:
            yield from (key for (key,) in db.execute(query, (storage.name, f"{FAILED}*")))

    def _cursors(self) -> Sequence[MessageCursor]:
        def read_task(data: bytes, priority: float) -> Waiting:
            return self._read_waiting(data, scheduled=False)

        def read_schedule(data: bytes, due: float) -> Waiting:
            return self._read_waiting(data, scheduled=True)

        queue = self._huey.storage.name
        return [
            SqlCursor(self._transaction, "task", queue, read_task),
            SqlCursor(self._transaction, "schedule", queue, read_schedule),
        ]

    @contextmanager
    def _transaction(self) -> Iterator[Any]:
        with self._storage() as storage, storage.db(commit=True) as db:
            try:
                yield db
            except KeyboardInterrupt:  # Huey rolls back only after an Exception
                storage.conn.rollback()
                raise

    @contextmanager
    def _storage(self, *, draining: bool = False) -> Iterator[Any]:
        with super()._storage() as storage, self._guard.using():
            yield storage

    def _close_file(self) -> None:
        # In immediate mode, Huey has put a storage in memory in this one's place.
        if getattr(self._huey.storage, "filename", ":memory:") != ":memory:":
            self._huey.storage.close()
