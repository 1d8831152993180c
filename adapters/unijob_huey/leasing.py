"""Hueys that a host can opt into, which lose no task when a worker is killed.

Each keeps the stock class's keys or tables, so waiting tasks stay where they are. A task that is handed out is held
under a lease, which a thread of the worker renews, and a due task moves to the queue in one step.
"""

import logging
import os
import struct
import threading
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from huey import Huey
from huey.storage import PriorityRedisStorage, RedisStorage, SqliteStorage
from huey.utils import utcnow

from unijob_brokers.inbox import LEASE, RENEW_EVERY, digest
from unijob_brokers.redis.scripts import NOW

log = logging.getLogger("unijob")

_POLL_EVERY = 0.05
_POLLS = 20


@dataclass(frozen=True)
class Receipt:
    token: str
    digest: str
    crashes: int


class _Leasing:
    """The part of a storage that is the same for all."""

    blocking = True  # `reserve` does its own waiting
    _pid: int | None = None
    _held: set[str]

    def claim(self, token: str) -> tuple[bytes, Receipt] | None:
        raise NotImplementedError

    def renew(self, tokens: list[str]) -> None:
        raise NotImplementedError

    def finish(self, receipt: Receipt) -> None:
        raise NotImplementedError

    def running(self) -> int:
        raise NotImplementedError

    def reserve(self) -> tuple[bytes | None, Receipt | None]:
        with _starting:
            if self._pid != os.getpid():  # each worker process renews its own
                self._pid, self._held = os.getpid(), set()
                threading.Thread(target=self._keep_renewing, name="unijob-leases", daemon=True).start()
        for _ in range(_POLLS):
            if found := self.claim(os.urandom(12).hex()):
                self._held.add(found[1].token)
                return found
            time.sleep(_POLL_EVERY)
        return None, None

    def ack(self, receipt: Receipt) -> None:
        self.let_go(receipt)
        self.finish(receipt)

    def let_go(self, receipt: Receipt) -> None:
        self._held.discard(receipt.token)

    def _keep_renewing(self) -> None:
        while True:
            time.sleep(RENEW_EVERY)
            try:
                if tokens := list(self._held):
                    self.renew(tokens)
            except Exception as error:
                log.warning("Renewing leases failed: %s", error)


_starting = threading.Lock()


class _LeasedHuey(Huey):
    def dequeue(self) -> Any:
        data, receipt = self.storage.reserve()
        if data is None:
            return None
        try:
            task = self.deserialize_task(data)
        except Exception:
            self.storage.ack(receipt)  # dropped, as by the stock class
            raise
        task.receipt = receipt
        return task

    def execute(self, task: Any, timestamp: datetime | None = None) -> Any:
        receipt = task.receipt
        try:
            return super().execute(task, timestamp)
        finally:
            if receipt:  # after an error or an interrupt no ack follows, and the lease has to run out
                self.storage.let_go(receipt)

    def read_schedule(self, timestamp: datetime | None = None) -> list[Any]:
        """Called once a second by the consumer's scheduler, which is left nothing to enqueue."""
        if not isinstance(self.storage, _Leasing):  # immediate mode
            return list(super().read_schedule(timestamp))
        storage: Any = self.storage
        storage.recover()
        for key, data in storage.due(timestamp or (utcnow() if self.utc else datetime.now())):  # noqa: DTZ005
            try:
                priority = self.deserialize_task(data).priority
            except Exception:
                priority = None  # a worker will report it
            storage.promote(key, data, priority)
        return []


# KEYS: the queue, the leases, what they hold, and the crash counts. A list's items have the score 0.
_CLAIM = f"""{NOW}
local popped = ARGV[1] == 'list' and {{redis.call('RPOP', KEYS[1]), 0}} or redis.call('ZPOPMIN', KEYS[1])
if popped[1] then
    redis.call('ZADD', KEYS[2], now + ARGV[3], ARGV[2])
    redis.call('HSET', KEYS[3], ARGV[2], popped[2] .. ' ' .. popped[1])
    return {{popped[1], redis.call('HGET', KEYS[4], redis.sha1hex(popped[1])) or 0}}
end"""
_RENEW = f"{NOW} for n = 2, #ARGV do redis.call('ZADD', KEYS[2], 'XX', now + ARGV[1], ARGV[n]) end"
_RECOVER = f"""{NOW}
for _, token in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now)) do
    local score, item = string.match(redis.call('HGET', KEYS[3], token), '^(%S+) (.*)$')
    if ARGV[1] == 'list' then redis.call('RPUSH', KEYS[1], item) else redis.call('ZADD', KEYS[1], score, item) end
    redis.call('HINCRBY', KEYS[4], redis.sha1hex(item), 1)
    redis.call('ZREM', KEYS[2], token)
    redis.call('HDEL', KEYS[3], token)
end"""
# KEYS: the schedule and the queue. ARGV: the task, then the rest of the command that enqueues it.
_PROMOTE = "if redis.call('ZREM', KEYS[1], ARGV[1]) == 1 then redis.call(ARGV[2], KEYS[2], unpack(ARGV, 3)) end"


class _RedisStorage(_Leasing, RedisStorage):
    kind = "list"

    def __init__(self, name: str = "huey", **options: Any) -> None:
        super().__init__(name, **options | {"blocking": True})
        self._keys = [self.queue_key, *(f"huey.{kind}.{self.name}" for kind in ("leases", "held", "crashes"))]
        self._claim, self._renew, self._recover, self._promote = map(
            self.conn.register_script, (_CLAIM, _RENEW, _RECOVER, _PROMOTE)
        )

    def claim(self, token: str) -> tuple[bytes, Receipt] | None:
        if not (found := self._claim(self._keys, [self.kind, token, LEASE])):
            return None
        item, crashes = found
        return item if self.kind == "list" else item[8:], Receipt(token, digest(item), int(crashes))

    def renew(self, tokens: list[str]) -> None:
        self._renew(self._keys, [LEASE, *tokens])

    def finish(self, receipt: Receipt) -> None:
        _, leases, held, crashes = self._keys
        self.conn.pipeline().zrem(leases, receipt.token).hdel(held, receipt.token).hdel(
            crashes, receipt.digest
        ).execute()

    def running(self) -> int:
        return int(self.conn.zcard(self._keys[1]))

    def recover(self) -> None:
        self._recover(self._keys, [self.kind])

    def due(self, now: datetime) -> list[tuple[None, bytes]]:
        return [(None, data) for data in self.conn.zrangebyscore(self.schedule_key, "-inf", self.convert_ts(now))]

    def promote(self, key: None, data: bytes, priority: int | None) -> None:
        stamped = struct.pack(">Q", time.time_ns() // 1000) + data  # the stock class's order among equals
        command = ["LPUSH", data] if self.kind == "list" else ["ZADD", -(priority or 0), stamped]
        self._promote([self.schedule_key, self.queue_key], [data, *command])


class _PriorityRedisStorage(_RedisStorage, PriorityRedisStorage):
    kind = "zset"


class _SqliteStorage(_Leasing, SqliteStorage):
    ddl = [  # noqa: RUF012
        *SqliteStorage.ddl,
        "create table if not exists lease (token text primary key, queue text, data blob, priority real, expiry real)",
        "create table if not exists crash (digest text primary key, count integer)",
    ]

    def claim(self, token: str) -> tuple[bytes, Receipt] | None:
        first = "select id, data, priority from task where queue = ? order by priority desc, id limit 1"
        if not self.sql(first, (self.name,), results=True):
            return None
        with self.db(commit=True) as db:
            if not (row := db.execute(first, (self.name,)).fetchone()):
                return None
            id, data, priority = row
            db.execute("delete from task where id = ?", (id,))
            db.execute(
                "insert into lease values (?, ?, ?, ?, ?)", (token, self.name, data, priority, time.time() + LEASE)
            )
            crashes = db.execute("select count from crash where digest = ?", (digest(data),)).fetchone()
        return data, Receipt(token, digest(data), crashes[0] if crashes else 0)

    def renew(self, tokens: list[str]) -> None:
        with self.db(commit=True) as db:
            db.executemany("update lease set expiry = ? where token = ?", [(time.time() + LEASE, t) for t in tokens])

    def finish(self, receipt: Receipt) -> None:
        with self.db(commit=True) as db:
            db.execute("delete from lease where token = ?", (receipt.token,))
            db.execute("delete from crash where digest = ?", (receipt.digest,))

    def running(self) -> int:
        return int(self.sql("select count(*) from lease where queue = ?", (self.name,), results=True)[0][0])

    def recover(self) -> None:
        query = "select token, data, priority from lease where queue = ? and expiry <= ?"
        with self.db(commit=True) as db:
            for token, data, priority in db.execute(query, (self.name, time.time())).fetchall():
                row = (self.name, data, priority)
                db.execute("insert into task values ((select min(id) - 1 from task), ?, ?, ?)", row)
                db.execute("delete from lease where token = ?", (token,))
                count = "insert into crash values (?, 1) on conflict (digest) do update set count = count + 1"
                db.execute(count, (digest(data),))

    def due(self, now: datetime) -> list[tuple[int, bytes]]:
        query = "select id, data from schedule where queue = ? and timestamp <= ? order by timestamp, id"
        return list(self.sql(query, (self.name, now.timestamp()), results=True))

    def promote(self, key: int, data: bytes, priority: int | None) -> None:
        with self.db(commit=True) as db:
            if db.execute("delete from schedule where id = ? and data = ?", (key, data)).rowcount:
                db.execute(
                    "insert into task (queue, data, priority) values (?, ?, ?)", (self.name, data, priority or 0)
                )


class LeasedRedisHuey(_LeasedHuey):
    """In place of RedisHuey."""

    storage_class = _RedisStorage


class LeasedPriorityRedisHuey(_LeasedHuey):
    """In place of PriorityRedisHuey."""

    storage_class = _PriorityRedisStorage


class LeasedSqliteHuey(_LeasedHuey):
    """In place of SqliteHuey."""

    storage_class = _SqliteStorage
