"""Leases beside the keys of RedisHuey and PriorityRedisHuey."""

import struct
import time
from collections.abc import Collection
from datetime import datetime
from typing import Any

from huey.storage import PriorityRedisStorage, RedisStorage

from unijob._redis import EVEN_WHEN_FULL, DrainingRedis
from unijob._timings import timings
from unijob_engine.leases import digest
from unijob_engine.redis.scripts import NOW
from unijob_huey.leased.base import LeasedHuey, Leasing, Receipt

# KEYS: the queue, the leases, what they hold, and the crash counts. A list's items have the score 0.
_CLAIM = f"""{NOW}
local popped = ARGV[1] == 'list' and {{redis.call('RPOP', KEYS[1]), 0}} or redis.call('ZPOPMIN', KEYS[1])
if popped[1] then
    redis.call('ZADD', KEYS[2], now + ARGV[3], ARGV[2])
    redis.call('HSET', KEYS[3], ARGV[2], popped[2] .. ' ' .. popped[1])
    return {{popped[1], redis.call('HGET', KEYS[4], redis.sha1hex(popped[1])) or 0}}
end"""
_RENEW = f"{EVEN_WHEN_FULL} {NOW} for n = 2, #ARGV do redis.call('ZADD', KEYS[2], 'XX', now + ARGV[1], ARGV[n]) end"
_RECOVER = f"""{EVEN_WHEN_FULL} {NOW}
for n = 2, #ARGV do
    local token = ARGV[n]
    if tonumber(redis.call('ZSCORE', KEYS[2], token) or now) < now then
    local score, item = string.match(redis.call('HGET', KEYS[3], token), '^(%S+) (.*)$')
    if ARGV[1] == 'list' then redis.call('RPUSH', KEYS[1], item) else redis.call('ZADD', KEYS[1], score, item) end
    redis.call('HINCRBY', KEYS[4], redis.sha1hex(item), 1)
    redis.call('ZREM', KEYS[2], token)
    redis.call('HDEL', KEYS[3], token)
    end
end
return redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now)"""
# KEYS: the schedule and the queue. ARGV: the task, then the rest of the command that enqueues it.
_PROMOTE = "if redis.call('ZREM', KEYS[1], ARGV[1]) == 1 then redis.call(ARGV[2], KEYS[2], unpack(ARGV, 3)) end"


class _RedisStorage(Leasing, RedisStorage):
    kind = "list"

    def __init__(self, name: str = "huey", **options: Any) -> None:
        super().__init__(name, **options | {"blocking": True})
        self._keys = [self.queue_key, *(f"huey.{kind}.{self.name}" for kind in ("leases", "held", "crashes"))]
        self._claim, self._renew, self._recover, self._promote = map(
            self.conn.register_script, (_CLAIM, _RENEW, _RECOVER, _PROMOTE)
        )

    def claim(self, token: str) -> tuple[bytes, Receipt] | None:
        if not (found := self._claim(self._keys, [self.kind, token, timings.lease])):
            return None
        item, crashes = found
        return item if self.kind == "list" else item[8:], Receipt(token, digest(item), int(crashes))

    def renew(self, tokens: list[str]) -> None:
        self._renew(self._keys, [timings.lease, *tokens])

    def finish(self, receipt: Receipt) -> None:
        _, leases, held, crashes = self._keys
        pipe: Any = DrainingRedis(connection_pool=self.conn.connection_pool).pipeline()
        pipe.zrem(leases, receipt.token).hdel(held, receipt.token).hdel(crashes, receipt.digest).execute()

    def running(self) -> int:
        return int(self.conn.zcard(self._keys[1]))

    def recover(self, overdue: Collection[str]) -> list[str]:
        return [token.decode() for token in self._recover(self._keys, [self.kind, *overdue])]

    def due(self, now: datetime) -> list[tuple[None, bytes]]:
        return [(None, data) for data in self.conn.zrangebyscore(self.schedule_key, "-inf", self.convert_ts(now))]

    def promote(self, key: None, data: bytes, priority: int | None) -> None:
        stamped = struct.pack(">Q", time.time_ns() // 1000) + data  # the stock class's order among equals
        command = ["LPUSH", data] if self.kind == "list" else ["ZADD", -(priority or 0), stamped]
        self._promote([self.schedule_key, self.queue_key], [data, *command])


class _PriorityRedisStorage(_RedisStorage, PriorityRedisStorage):
    kind = "zset"


class LeasedRedisHuey(LeasedHuey):
    """In place of RedisHuey."""

    storage_class = _RedisStorage


class LeasedPriorityRedisHuey(LeasedHuey):
    """In place of PriorityRedisHuey."""

    storage_class = _PriorityRedisStorage
