"""Leases on SQLite, on the rows of Huey's `task` table. Each method works inside its caller's transaction.

An expiry of 0 marks a message that was given back. One that is too far ahead is from before the clock went back, and
counts as expired.
"""

import os
import time
from collections.abc import Collection
from typing import Any

from unijob._leases import digest
from unijob._timings import timings
from unijob_engine.sqlite import task_table

EXPIRED = "queue = :name and expiry not between :now and :latest"


def moment(queue: str) -> dict[str, object]:
    """The parameters of `EXPIRED`."""
    return {"name": queue, "now": time.time(), "latest": time.time() + 2 * timings.lease}


class SqliteLeases:
    def __init__(self, leases: str, crashes: str, crash_row: str) -> None:
        """The two tables' names, and the values of a new row of the second, from `:digest` and `:name`."""
        self._leases, self._crashes, self._crash_row = leases, crashes, crash_row
        self._take_over = f"update {leases} set queue = ?, expiry = ?, priority = ?, data = ? where token = ?"

    def hold(self, db: Any, queue: str, row: tuple[int, float, bytes]) -> tuple[str, int]:
        """Lease a row of `task_table.FIRST`. Returns the token, and how often a run of it has crashed."""
        return self.take(db, queue, row, None), self.crashes(db, row[2])

    def take(self, db: Any, queue: str, row: tuple[int, float, bytes], finished: str | None) -> str:
        """Lease a row, and return the token. Taking over a `finished` lease ends that, and leaves the index alone."""
        id, priority, data = row
        db.execute(task_table.DELETE, (id,))
        lease = (queue, time.time() + timings.lease, priority, data)
        if finished and db.execute(self._take_over, (*lease, finished)).rowcount:
            return finished
        token = os.urandom(12).hex()
        insert = f"insert into {self._leases} (queue, expiry, priority, data, token) values (?, ?, ?, ?, ?)"
        db.execute(insert, (*lease, token))
        return token

    def crashes(self, db: Any, data: bytes) -> int:
        row = db.execute(f"select count from {self._crashes} where digest = ?", (digest(data),)).fetchone()
        return int(row[0]) if row else 0

    def renew(self, db: Any, tokens: Collection[str]) -> None:
        rows = [(time.time() + timings.lease, token) for token in tokens]
        db.executemany(f"update {self._leases} set expiry = ? where token = ? and expiry > 0", rows)

    def ack(self, db: Any, token: str) -> None:
        db.execute(f"delete from {self._leases} where token = ?", (token,))

    def forget_crashes(self, db: Any, digest: str) -> None:
        db.execute(f"delete from {self._crashes} where digest = ?", (digest,))

    def give_back(self, db: Any, token: str) -> None:
        db.execute(f"update {self._leases} set expiry = 0 where token = ?", (token,))

    def recover(self, db: Any, queue: str, overdue: Collection[str]) -> list[str]:
        """See `Reaper.reap`."""
        query = f"select token, expiry, priority, data from {self._leases} where {EXPIRED} order by rowid desc"
        count = f"insert into {self._crashes} values {self._crash_row}"
        count += " on conflict (digest) do update set count = count + 1"
        others = []
        for token, expiry, priority, data in db.execute(query, moment(queue)).fetchall():
            if expiry and token not in overdue:
                others.append(token)
                continue
            db.execute(task_table.PUSH_TO_FRONT, (queue, data, priority))
            self.ack(db, token)
            if expiry:  # its worker died, and did not give it back
                db.execute(count, {"digest": digest(data), "name": queue})
        return others
