"""Leases beside the keys of RedisHuey and PriorityRedisHuey."""

import struct
import time
from collections.abc import Collection
from datetime import datetime
from typing import Any

from huey.storage import PriorityRedisStorage, RedisStorage

from unijob._leases import digest
from unijob._timings import timings
from unijob.store.presence import Presence, RedisPresence
from unijob_engine.redis.leases import FUNCTIONS, RedisLeases
from unijob_huey.leased.base import LeasedHuey, Leasing, Receipt

# With priorities, the stock class puts the time before each task, which orders it among its equals.
_STAMP = struct.Struct(">Q")

# KEYS: those of the leases, and the queue. ARGV: its kind, a token and the lease. A list's items have the score 0.
_CLAIM = f"""{FUNCTIONS}
local popped = ARGV[1] == 'list' and {{redis.call('RPOP', KEYS[4]), 0}} or redis.call('ZPOPMIN', KEYS[4])
if popped[1] then
    return {{popped[1], hold(KEYS[1], KEYS[2], KEYS[3], ARGV[2], ARGV[3], popped[2] .. ' ', popped[1])}}
end"""
_PUSH = {"list": "'RPUSH', KEYS[4], item", "zset": "'ZADD', KEYS[4], score, item"}
# KEYS: the schedule and the queue. ARGV: the task, then the rest of the command that enqueues it.
_PROMOTE = "if redis.call('ZREM', KEYS[1], ARGV[1]) == 1 then redis.call(ARGV[2], KEYS[2], unpack(ARGV, 3)) end"


class _RedisStorage(Leasing, RedisStorage):
    kind = "list"

    def __init__(self, name: str = "huey", **options: Any) -> None:
        super().__init__(name, **options | {"blocking": True})
        keys = [*(f"huey.{kind}.{self.name}" for kind in ("leases", "held", "crashes")), self.queue_key]
        put_back = f"local score, item = string.match(held, '^(%S+) (.*)$') redis.call({_PUSH[self.kind]}) return item"
        self._leases = RedisLeases(self.conn, keys, put_back)
        self._claim = self.conn.register_script(_CLAIM)
        self._promote = self.conn.register_script(_PROMOTE)

    def make_presence(self) -> Presence:
        return RedisPresence(lambda: self.conn)

    def claim(self, token: str) -> tuple[bytes, Receipt] | None:
        found = self._claim(self._leases.keys, [self.kind, token, timings.lease])
        if not found:
            return None
        item, crashes = found
        data = item if self.kind == "list" else item[_STAMP.size :]
        return data, Receipt(token, digest(item), int(crashes))

    def renew(self, tokens: list[str]) -> None:
        self._leases.renew(tokens)

    def finish(self, receipt: Receipt) -> None:
        self._leases.ack(receipt.token, receipt.digest)

    def give_back(self, token: str) -> None:
        self._leases.give_back(token)

    def running(self) -> int:
        return self._leases.count()

    def recover(self, overdue: Collection[str]) -> list[str]:
        return self._leases.recover(overdue)

    def due(self, now: datetime) -> list[tuple[None, bytes]]:
        return [(None, data) for data in self.conn.zrangebyscore(self.schedule_key, "-inf", self.convert_ts(now))]

    def promote(self, key: None, data: bytes, priority: int | None) -> None:
        command: list[Any] = ["LPUSH", data]
        if self.kind == "zset":
            command = ["ZADD", -(priority or 0), _STAMP.pack(time.time_ns() // 1000) + data]
        self._promote([self.schedule_key, self.queue_key], [data, *command])


class _PriorityRedisStorage(_RedisStorage, PriorityRedisStorage):
    kind = "zset"


class LeasedRedisHuey(LeasedHuey):
    """Use it in place of RedisHuey."""

    storage_class = _RedisStorage


class LeasedPriorityRedisHuey(LeasedHuey):
    """Use it in place of PriorityRedisHuey."""

    storage_class = _PriorityRedisStorage
