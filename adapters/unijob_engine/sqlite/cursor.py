"""Paging through a SQLite table, and taking jobs from it."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from unijob.adapter import Waiting
from unijob_engine.cursors import ASIDE, BATCH_BYTES, PRIORITY_LEVELS

MOVING = (
    "create table if not exists unijob_moving (id integer primary key, queue text not null, expiry real not null,"
    " origin text not null, rank real not null, data blob not null)"
)

# Each table's column for the message, the one that orders it, and the direction of that.
_TABLES = {
    "task": ("data", "priority", "desc"),
    "schedule": ("data", "timestamp", "asc"),
    "unijob_delayed": ("envelope", "due", "asc"),
}

_LAST_ID = 2**63 - 1

QueuedRow = tuple[float, int, bytes]
"""A row's priority or due time, its id, and its message."""


@dataclass
class SqlCursor:
    writing: Callable[[], AbstractContextManager[Any]]
    table: str
    queue: str
    """The queue's name as the table has it."""
    read: Callable[[bytes, float], Waiting]
    _abandoned_at = 0.0

    @property
    def timed(self) -> bool:
        return self.table != "task"

    def heads(self) -> list[Waiting]:
        """The first message of each priority, or the one that is due first."""
        heads = []
        after: QueuedRow | None = None
        for _ in range(1 if self.timed else PRIORITY_LEVELS):
            page = self.page(after, 1)
            if not page:
                break
            [(row, waiting)] = page
            heads.append(waiting)
            after = (row[0], _LAST_ID, b"")  # past all others of that priority
        return heads

    def size(self) -> int:
        with self.writing() as db:
            return int(db.execute(f"select count(*) from {self.table} where queue = ?", (self.queue,)).fetchone()[0])

    def page(self, after: QueuedRow | None, most: int) -> list[tuple[QueuedRow, Waiting]]:
        data, rank, way = _TABLES[self.table]
        select = f"select {rank}, id, cast({data} as blob) from {self.table} where queue = :queue"
        order = f"order by {rank} {way}, id limit :most"
        given: dict[str, object] = {"queue": self.queue, "most": most}
        queries = [f"{select} {order}"]
        if after:
            given["rank"], given["id"], _ = after
            beyond = "<" if way == "desc" else ">"
            # Two queries, so that each can use the index.
            queries = [
                f"{select} and {rank} = :rank and id > :id {order}",
                f"{select} and {rank} {beyond} :rank {order}",
            ]
        with self.writing() as db:
            rows = up_to_bytes(islice((row for query in queries for row in db.execute(query, given)), most))
        return [(row, self.read(row[2], row[0])) for row in rows]

    def set_aside(self, after: QueuedRow | None, handles: Sequence[QueuedRow]) -> list[int]:
        self._abandoned_at = time.time() + ASIDE
        taken = []
        # SQLite gives a deleted row's id to the next, so that alone could name another message by now.
        delete = f"delete from {self.table} where id = ? and cast({_TABLES[self.table][0]} as blob) = ?"
        with self.writing() as db:
            db.execute(MOVING)
            for place, (rank, id, data) in enumerate(handles):
                if db.execute(delete, (id, data)).rowcount:
                    row = (self.queue, self._abandoned_at, self.table, rank, data)
                    db.execute("insert into unijob_moving values (null, ?, ?, ?, ?, ?)", row)
                    taken.append(place)
        return taken

    def drop(self, handles: Sequence[QueuedRow]) -> None:
        with self.writing() as db:
            db.execute("delete from unijob_moving where queue = ? and expiry = ?", (self.queue, self._abandoned_at))

    def put_back(self) -> None:
        with self.writing() as db:
            put_back(db, self.queue, float("inf"))


def up_to_bytes(rows: Iterable[Any]) -> list[Any]:
    """The first rows, as far as their last columns fill a batch."""
    taken, size = [], 0
    for row in rows:
        taken.append(row)
        size += len(row[-1])
        if size >= BATCH_BYTES:
            break
    return taken


def aside(db: Any, queue: str, until: float = float("inf")) -> list[Any]:
    """What migrations have set aside, last first. A host's file has that table only once there was one."""
    if not db.execute("select 1 from sqlite_master where name = 'unijob_moving'").fetchone():
        return []
    query = "select id, origin, rank, data from unijob_moving where queue = ? and expiry <= ? order by id desc"
    return list(db.execute(query, (queue, until)))


def put_back(db: Any, queue: str, until: float) -> None:
    for id, table, *message in aside(db, queue, until):
        data, rank, _ = _TABLES[table]
        front = f"(select min(id) - 1 from {table})"
        db.execute(f"insert into {table} (id, queue, {rank}, {data}) values ({front}, ?, ?, ?)", (queue, *message))
        db.execute("delete from unijob_moving where id = ?", (id,))
