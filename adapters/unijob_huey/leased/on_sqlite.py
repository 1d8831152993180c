"""Leases beside the tables of SqliteHuey."""

import time
from collections.abc import Collection
from datetime import datetime

from huey.storage import SqliteStorage

from unijob._timings import timings
from unijob_engine.leases import digest
from unijob_engine.sqlite import task_table
from unijob_huey.leased.base import LeasedHuey, Leasing, Receipt


class _SqliteStorage(Leasing, SqliteStorage):
    ddl = [  # noqa: RUF012
        *SqliteStorage.ddl,
        "create table if not exists lease (token text primary key, queue text, data blob, priority real, expiry real)",
        "create table if not exists crash (digest text primary key, count integer)",
    ]

    def claim(self, token: str) -> tuple[bytes, Receipt] | None:
        if not self.sql(task_table.FIRST, (self.name,), results=True):
            return None
        with self.db(commit=True) as db:
            if not (row := db.execute(task_table.FIRST, (self.name,)).fetchone()):
                return None
            id, priority, data = row
            db.execute(task_table.DELETE, (id,))
            db.execute(
                "insert into lease values (?, ?, ?, ?, ?)",
                (token, self.name, data, priority, time.time() + timings.lease),
            )
            crashes = db.execute("select count from crash where digest = ?", (digest(data),)).fetchone()
        return data, Receipt(token, digest(data), crashes[0] if crashes else 0)

    def renew(self, tokens: list[str]) -> None:
        with self.db(commit=True) as db:
            db.executemany(
                "update lease set expiry = ? where token = ?", [(time.time() + timings.lease, t) for t in tokens]
            )

    def finish(self, receipt: Receipt) -> None:
        with self.db(commit=True) as db:
            db.execute("delete from lease where token = ?", (receipt.token,))
            db.execute("delete from crash where digest = ?", (receipt.digest,))

    def running(self) -> int:
        return int(self.sql("select count(*) from lease where queue = ?", (self.name,), results=True)[0][0])

    def recover(self, overdue: Collection[str]) -> list[str]:
        query = "select token, data, priority from lease where queue = ? and expiry <= ?"
        with self.db(commit=True) as db:
            expired = db.execute(query, (self.name, time.time())).fetchall()
            for token, data, priority in (row for row in expired if row[0] in overdue):
                db.execute(task_table.PUSH_TO_FRONT, (self.name, data, priority))
                db.execute("delete from lease where token = ?", (token,))
                count = "insert into crash values (?, 1) on conflict (digest) do update set count = count + 1"
                db.execute(count, (digest(data),))
        return [token for token, *_ in expired if token not in overdue]

    def due(self, now: datetime) -> list[tuple[int, bytes]]:
        query = "select id, data from schedule where queue = ? and timestamp <= ? order by timestamp, id"
        return list(self.sql(query, (self.name, now.timestamp()), results=True))

    def promote(self, key: int, data: bytes, priority: int | None) -> None:
        with self.db(commit=True) as db:
            if db.execute("delete from schedule where id = ? and data = ?", (key, data)).rowcount:
                db.execute(task_table.PUSH, (self.name, data, priority or 0))


class LeasedSqliteHuey(LeasedHuey):
    """In place of SqliteHuey."""

    storage_class = _SqliteStorage
