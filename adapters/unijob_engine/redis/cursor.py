"""Paging through a Redis list or sorted set, and taking jobs from it."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

from unijob._lua import EVEN_WHEN_FULL
from unijob.adapter import Waiting
from unijob_engine.cursors import ASIDE, BATCH, BATCH_BYTES, PRIORITY_LEVELS

Entry = tuple[bytes, float]
"""An item, and in a sorted set its score."""

# KEYS[1] is the list or set. ARGV: its kind, and the item to start after. If a worker has taken that one, it has taken
# those before it too. An index would be of no use, since workers shift it.
_WINDOW = """
local key, kind = KEYS[1], ARGV[1]
local function window(most, bytes, size)
    local start, items = 0, {}
    if ARGV[2] ~= '' then
        local found
        if kind == 'Z' then found = redis.call('ZRANK', key, ARGV[2])
        else found = redis.call('LPOS', key, ARGV[2], 'RANK', kind == 'L' and 1 or -1) end
        if found then start = kind == 'R' and redis.call('LLEN', key) - found or found + 1 end
    end
    for n = start, start + most - 1 do
        local item, score
        if kind == 'Z' then item, score = unpack(redis.call('ZRANGE', key, n, n, 'WITHSCORES'))
        else item = redis.call('LINDEX', key, kind == 'L' and n or -n - 1) end
        if not item then break end
        items[#items + 1] = item
        items[#items + 1] = score
        bytes = bytes - size(item)
        if bytes <= 0 then break end
    end
    return items, start
end
"""

# KEYS: the list or set, and the set of what is aside.
# ARGV goes on with the time at which the batch is abandoned, and the items.
_SET_ASIDE = f"""{EVEN_WHEN_FULL} {_WINDOW}
local taken, indexes = {{}}, {{}}
if kind ~= 'Z' then
    local items, start = window({2 * BATCH}, {2 * BATCH_BYTES}, string.len)
    for n = #items, 1, -1 do
        indexes[items[n]] = indexes[items[n]] or {{}}
        table.insert(indexes[items[n]], kind == 'L' and start + n - 1 or -start - n)
    end
end
for n = 4, #ARGV do
    local item, where = ARGV[n]
    if kind == 'Z' then
        where = redis.call('ZSCORE', key, item)
        redis.call('ZREM', key, item)
    else
        where = table.remove(indexes[item] or {{}})
        if where then redis.call('LSET', key, where, 'unijob-gap') end
    end
    if where then
        redis.call('ZADD', KEYS[2], ARGV[3], string.format('%04d', n) .. cmsgpack.pack(key, kind, where, item))
        taken[#taken + 1] = n - 4
    end
end
if kind ~= 'Z' and #taken > 0 then redis.call('LREM', key, kind == 'L' and #taken or -#taken, 'unijob-gap') end
return taken
"""

PUT_BACK = f"""
for _, entry in ipairs(redis.call('ZREVRANGEBYSCORE', KEYS[1], ARGV[1], '-inf')) do
    {EVEN_WHEN_FULL}
    local key, kind, score, item = cmsgpack.unpack(string.sub(entry, 5))
    if kind == 'Z' then redis.call('ZADD', key, score, item) else redis.call(kind .. 'PUSH', key, item) end
    redis.call('ZREM', KEYS[1], entry)
end
"""
"""KEYS: the set of what is aside. ARGV: the time up to which batches count as abandoned."""


@dataclass
class RedisCursor:
    """A `MessageCursor` over one key."""

    talking: Callable[[], AbstractContextManager[Any]]
    key: str
    kind: Literal["L", "R", "Z"]
    """The end of a list that workers pop, or Z for a sorted set."""
    stem: str
    """How the queue's own keys start."""
    read: Callable[[list[Entry]], Sequence[Waiting | None]]
    forget: Callable[[Any, bytes], None] = lambda pipe, item: None
    """It adds the commands that delete what the backend stores of an item elsewhere."""
    body_size: str = "0"
    timed: bool = False
    """Whether it holds delayed messages, which may have come due."""
    _abandoned_at = 0.0
    """The score of the batch that is set aside, which also tells it from other batches."""

    def size(self) -> int:
        with self.talking() as client:
            return int(client.zcard(self.key) if self.kind == "Z" else client.llen(self.key))

    def heads(self) -> Sequence[Waiting | None]:
        if self.kind != "Z" or self.timed:
            if not self.size():
                return []
            return [waiting for _, waiting in self.page(None, 1)]
        # This set is ordered by priority, so it takes the first item of each score.
        entries: list[Entry] = []
        with self.talking() as client:
            for _ in range(PRIORITY_LEVELS):
                beyond = f"({entries[-1][1]!r}" if entries else "-inf"
                first = client.zrangebyscore(self.key, beyond, "+inf", 0, 1, withscores=True)
                if not first:
                    break
                [(item, score)] = first
                entries.append((item, float(score)))
        return self.read(entries)

    def page(self, after: bytes | None, most: int) -> list[tuple[bytes, Waiting | None]]:
        size = f"function(item) return #item + {self.body_size} end"
        script = f"{_WINDOW} return (window(ARGV[3], {BATCH_BYTES}, {size}))"
        with self.talking() as client:
            reply = client.eval(script, 1, self.key, self.kind, after or "", most)
        if self.kind == "Z":
            entries = [(item, float(score)) for item, score in zip(reply[::2], reply[1::2], strict=True)]
        else:
            entries = [(item, 0.0) for item in reply]
        return [(item, waiting) for (item, _), waiting in zip(entries, self.read(entries), strict=True)]

    def set_aside(self, after: bytes | None, handles: Sequence[bytes]) -> list[int]:
        self._abandoned_at = time.time() + ASIDE
        keys = self.key, f"{self.stem}moving"
        with self.talking() as client:
            return list(client.eval(_SET_ASIDE, 2, *keys, self.kind, after or "", self._abandoned_at, *handles))

    def drop(self, handles: Sequence[bytes]) -> None:
        with self.talking() as client, client.pipeline() as pipe:
            pipe.zremrangebyscore(f"{self.stem}moving", self._abandoned_at, self._abandoned_at)
            for item in handles:
                self.forget(pipe, item)
            pipe.execute()

    def put_back(self) -> None:
        with self.talking() as client:
            client.eval(PUT_BACK, 1, f"{self.stem}moving", "+inf")
