"""Leases beside the tables of SqliteHuey."""

from collections.abc import Collection
from datetime import datetime
from pathlib import Path

from huey.storage import SqliteStorage

from unijob._leases import digest
from unijob.store.presence import FilePresence, Presence
from unijob_engine.sqlite import task_table
from unijob_engine.sqlite.leases import SqliteLeases
from unijob_huey.leased.base import LeasedHuey, Leasing, Receipt

_LEASES = SqliteLeases("lease", "crash", "(:digest, 1)")


class _SqliteStorage(Leasing, SqliteStorage):
    ddl = [
        *SqliteStorage.ddl,
        "create table if not exists lease (token text primary key, queue text, data blob, priority real, expiry real)",
        "create table if not exists crash (digest text primary key, count integer)",
    ]

    def make_presence(self) -> Presence:
        return Presence() if self.filename == ":memory:" else FilePresence(Path(self.filename))

    def claim(self, token: str) -> tuple[bytes, Receipt] | None:
        # An idle worker only reads, and so takes no lock.
        if not self.sql(task_table.FIRST, (self.name,), results=True):
            return None
        with self.db(commit=True) as db:
            row = db.execute(task_table.FIRST, (self.name,)).fetchone()
            if not row:
                return None
            given, crashes = _LEASES.hold(db, self.name, row)
            db.execute("update lease set token = ? where token = ?", (token, given))
        _, _, data = row
        return data, Receipt(token, digest(data), crashes)

    def renew(self, tokens: list[str]) -> None:
        with self.db(commit=True) as db:
            _LEASES.renew(db, tokens)

    def finish(self, receipt: Receipt) -> None:
        with self.db(commit=True) as db:
            _LEASES.ack(db, receipt.token)
            _LEASES.forget_crashes(db, receipt.digest)

    def give_back(self, token: str) -> None:
        with self.db(commit=True) as db:
            _LEASES.give_back(db, token)

    def running(self) -> int:
        return int(self.sql("select count(*) from lease where queue = ?", (self.name,), results=True)[0][0])

    def recover(self, overdue: Collection[str]) -> list[str]:
        with self.db(commit=True) as db:
            return _LEASES.recover(db, self.name, overdue)

    def due(self, now: datetime) -> list[tuple[int, bytes]]:
        query = "select id, data from schedule where queue = ? and timestamp <= ? order by timestamp, id"
        return list(self.sql(query, (self.name, now.timestamp()), results=True))

    def promote(self, key: int, data: bytes, priority: int | None) -> None:
        with self.db(commit=True) as db:
            if db.execute("delete from schedule where id = ? and data = ?", (key, data)).rowcount:
                db.execute(task_table.PUSH, (self.name, data, priority or 0))


class LeasedSqliteHuey(LeasedHuey):
    """Use it in place of SqliteHuey."""

    storage_class = _SqliteStorage
