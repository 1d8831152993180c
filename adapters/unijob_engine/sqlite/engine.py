"""The engine on SQLite.

Ready jobs stand in Huey's own `task` table. Delayed jobs, leases and parked jobs have tables beside it, and every
move between them is one transaction: Huey's own storage deletes a task as it hands it out.
"""

import sqlite3
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from unijob.adapter import (
    Adapter,
    BackendURL,
    Capabilities,
    Choose,
    Counts,
    Envelope,
    Move,
    Parked,
    Verdict,
    Waiting,
    Worker,
    envelope_in,
    offset,
)
from unijob.errors import UnreadableMessage
from unijob_engine import cursors
from unijob_engine.consumer import Delivery
from unijob_engine.managed import CAPABILITIES, namespace_of
from unijob_engine.sqlite import task_table
from unijob_engine.sqlite.cursor import SqlCursor, put_back, up_to_bytes
from unijob_engine.sqlite.fetching import FEW_QUEUES, Fetcher
from unijob_engine.sqlite.file import SqliteFile, url_of
from unijob_engine.sqlite.leases import EXPIRED, SqliteLeases, moment

_MOVED_AT_ONCE = 500
_LAST_ID = 2**63 - 1

_LEASES = SqliteLeases("unijob_leases", "unijob_crashes", "(:digest, :name, 1)")
_COUNTS = """select
    (select count(*) from task where queue = :name) + (select count(*) from unijob_moving where queue = :name),
    (select count(*) from unijob_delayed where queue = :name and due <= :now),
    (select count(*) from unijob_delayed where queue = :name and due > :now),
    (select count(*) from unijob_leases where queue = :name),
    (select count(*) from unijob_failed where queue = :name)"""
_ANY_DUE = f"""select 1 from unijob_leases where {EXPIRED}
    union all select 1 from unijob_moving where queue = :name and expiry <= :now
    union all select 1 from unijob_delayed where queue = :name and due <= :now limit 1"""
_NEXT_PARKED = "select id, queue, cast(record as blob) from unijob_failed where id > ? and id <= ? order by id limit 1"
_PARKED_BEFORE = """select id, queue, cast(record as blob) from unijob_failed
    where id < ?1 and substr(queue, 1, length(?2)) = ?2 order by id desc limit ?3"""
_PARKED_BY_START = "select id, queue, record from unijob_failed where substr(record, 1, 45) between ? and ? order by id"
_TABLES = ("task", "unijob_delayed", "unijob_leases", "unijob_crashes", "unijob_failed", "unijob_moving")
_QUEUES = " union ".join(map(task_table.queues_in, _TABLES))
_QUEUES_WITH_TIMES = " union ".join(map(task_table.queues_in, ("unijob_delayed", "unijob_leases", "unijob_moving")))


class SqliteEngine(Adapter):
    skips_paused_queues = True

    def __init__(
        self,
        url: BackendURL,
        prefix: str | None,
        format: Callable[[Envelope], bytes],
        work: "Callable[[SqliteEngine, Worker], None]",
    ) -> None:
        self.url, self.name, self.namespace = url, str(url), namespace_of(url, prefix)
        self._format, self._work = format, work
        self._file = SqliteFile(url)
        self._fetcher = Fetcher(self._file, _LEASES, self.namespace)

    def capabilities(self, queue: str) -> Capabilities:
        return CAPABILITIES

    def send(self, envelopes: Sequence[Envelope]) -> None:
        self.resend(envelopes)

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        ready, delayed = [], []
        for envelope in envelopes:
            due = envelope.run_at.timestamp() if envelope.run_at else 0
            if due > time.time():
                delayed.append((self._name(envelope.queue), due, envelope.dumps().encode()))
            else:
                ready.append(self._task(envelope))
        push = task_table.PUSH_TO_FRONT if front else task_table.PUSH
        if len(ready) == 1 and not delayed:
            self._file.write(push, ready[0])
            return
        with self._file.writing() as db:
            db.executemany(push, ready)
            if delayed:
                db.executemany("insert into unijob_delayed (queue, due, envelope) values (?, ?, ?)", delayed)

    def park(self, parked: Parked) -> None:
        with self._file.writing() as db:
            self._park(db, parked)

    def work(self, worker: Worker) -> None:
        self._work(self, worker)

    def queues(self) -> list[str]:
        with self._file.looking() as db:
            queues = [self._queue(name) for (name,) in db.execute(_QUEUES)]
        return [queue for queue in queues if queue]

    def prefixes(self) -> list[str]:
        with self._file.looking() as db:
            spaces = {name.partition(":")[0] for (name,) in db.execute(_QUEUES)}
        return [each.removeprefix(f"{self.namespace}.") for each in spaces if each.startswith(f"{self.namespace}.")]

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        counts = {}
        with self._file.looking() as db:
            for queue in queues:
                ready, due, *others = db.execute(_COUNTS, {"name": self._name(queue), "now": time.time()}).fetchone()
                counts[queue] = Counts(ready + due, *others)
        return counts

    def sweep_parked(self, visit: Callable[[Parked], bool]) -> None:
        with self._file.looking() as db:
            [last] = db.execute("select max(id) from unijob_failed").fetchone()
        if last is None:
            return
        id = 0
        while True:  # only up to `last`, so that a job which is retried and fails again is not met twice
            with self._file.reading() as db:
                row = db.execute(_NEXT_PARKED, (id, last)).fetchone()
            if not row:
                return
            id = row[0]
            self._visit(row, visit)

    def parked_page(self, after: str, most: int) -> tuple[list[Parked], str]:
        before = offset(after) or _LAST_ID
        with self._file.looking() as db:  # one row more tells whether another page follows
            rows = db.execute(_PARKED_BEFORE, (before, f"{self.namespace}:", most + 1)).fetchall()
        found = [Parked.loads(record, name.partition(":")[2]) for _, name, record in rows[:most]]
        if len(rows) <= most:
            return found, ""
        return found, str(rows[most - 1][0])

    def find_parked(self, id: str, visit: Callable[[Parked], bool]) -> None:
        # An index holds each record's first 45 bytes, which reach to the end of one of unijob's own ids.
        start = f'{{"v":1,"id":"{id}"'.encode()[:45]
        with self._file.looking() as db:
            rows = db.execute(_PARKED_BY_START, (start, start + b"\xff")).fetchall()
        for row in rows:
            self._visit(row, lambda parked: parked.id == id and visit(parked))

    def _visit(self, row: tuple[int, str, bytes], visit: Callable[[Parked], bool]) -> None:
        id, name, record = row
        queue = self._queue(name)
        if queue and visit(Parked.loads(record, queue)):
            with self._file.writing() as db:
                db.execute("delete from unijob_failed where id = ?", (id,))

    def sweep_waiting(self, queues: Sequence[str], choose: Choose, move: Move) -> None:
        if not self._file.path.exists():  # writing would make the file
            return
        for queue in queues:
            cursors.sweep(self._cursors(queue, self._file.writing), choose, move)

    def browse(self, queue: str, *, delayed: bool) -> Iterator[Waiting]:
        return cursors.browse(self._cursors(queue, self._file.looking), delayed=delayed)

    def heads(self, queue: str) -> list[Waiting]:
        return cursors.heads(self._cursors(queue, self._file.looking))

    def _cursors(self, queue: str, transaction: Callable[[], AbstractContextManager[Any]]) -> list[SqlCursor]:
        def ready(data: bytes, priority: float) -> Waiting:
            return Waiting(queue, envelope_in(data) or data)

        def delayed(payload: bytes, due: float) -> Waiting:
            return Waiting(queue, payload, delayed=due > time.time())

        tables = {"task": ready, "unijob_delayed": delayed}
        return [SqlCursor(transaction, name, self._name(queue), read) for name, read in tables.items()]

    def verdict(self, queues: Sequence[str]) -> Verdict:
        path = self._file.path
        if path.exists():
            return Verdict(True)
        return Verdict(True, f"There is no file {path} yet; check the path.")

    def store(self) -> str:
        return url_of(self._file.path)

    def place(self) -> Hashable:
        return self._file.path.resolve(), self.namespace

    def destroy(self) -> None:
        names = [(self._name(queue),) for queue in self.queues()]
        with self._file.writing() as db:
            for table in _TABLES:
                db.executemany(f"delete from {table} where queue = ?", names)

    # A worker's `LeaseStorage`.

    def ack_and_fetch(self, done: Delivery | None, queues: Sequence[str]) -> Delivery | None:
        return self._fetcher.ack_and_fetch(done, queues)

    def message(self, delivery: Delivery) -> bytes:
        return delivery.item

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        with self._file.writing() as db:
            _LEASES.renew(db, [delivery.token for delivery in deliveries])

    def expire(self, delivery: Delivery) -> None:
        with self._file.writing() as db:
            _LEASES.give_back(db, delivery.token)

    def requeue_due(self, queues: Sequence[str], overdue: Collection[str]) -> list[str]:
        with self._file.reading() as db:
            if len(queues) > FEW_QUEUES:
                names = {name for (name,) in db.execute(_QUEUES_WITH_TIMES)}
                queues = [queue for queue in queues if self._name(queue) in names]
            due = [queue for queue in queues if db.execute(_ANY_DUE, moment(self._name(queue))).fetchone()]
        expired = []
        for queue in due:
            with self._file.writing() as db:
                put_back(db, self._name(queue), time.time())
                expired += _LEASES.recover(db, self._name(queue), overdue)
                more = self._promote(db, queue)
            while more:
                with self._file.writing() as db:
                    more = self._promote(db, queue)
        return expired

    def _promote(self, db: sqlite3.Connection, queue: str) -> bool:
        query = "select id, envelope from unijob_delayed where queue = ? and due <= ? order by due, id limit ?"
        due = up_to_bytes(db.execute(query, (self._name(queue), time.time(), _MOVED_AT_ONCE)))
        for id, payload in due:
            try:
                db.execute(task_table.PUSH, self._task(Envelope.loads(payload)))
            except UnreadableMessage as error:
                self._park(db, Parked.unreadable(payload, queue, str(error)))
            db.execute("delete from unijob_delayed where id = ?", (id,))
        return bool(due)

    def _task(self, envelope: Envelope) -> tuple[str, bytes, int]:
        return self._name(envelope.queue), self._format(envelope), 9 - envelope.priority  # Huey runs largest first

    def _park(self, db: sqlite3.Connection, parked: Parked) -> None:
        db.execute(
            "insert into unijob_failed (queue, record) values (?, ?)", (self._name(parked.queue), parked.dumps())
        )

    def _name(self, queue: str) -> str:
        return f"{self.namespace}:{queue}"

    def _queue(self, name: str) -> str | None:
        """The queue that a table's name for it stands for, or None if that is of another namespace."""
        namespace, _, queue = name.partition(":")
        return queue if namespace == self.namespace else None
