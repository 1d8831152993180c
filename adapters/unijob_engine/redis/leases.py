"""Leases on Redis.

A queue has its `leases` (a sorted set, token to expiry by the server's clock), what they have `held` (a hash, token to
the item and its rank), and its `crashes` (a hash, by the item's SHA-1). An expiry of 0 marks an item that was given
back. One that is too far ahead is from before the clock went back, and counts as expired.
"""

from collections.abc import Collection, Sequence
from typing import Any

from unijob._lua import EVEN_WHEN_FULL
from unijob._timings import timings

NOW = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1000000
"""

FUNCTIONS = f"""
local function hold(leases, held, crashes, token, seconds, rank, item)
    {NOW}
    redis.call('ZADD', leases, now + seconds, token)
    redis.call('HSET', held, token, rank .. item)
    return redis.call('HGET', crashes, redis.sha1hex(item)) or '0'
end
local function ack(leases, held, crashes, token, digest)
    redis.call('ZREM', leases, token)
    redis.call('HDEL', held, token)
    redis.call('HDEL', crashes, digest)
end
"""
"""These Lua functions are for a script that pops an item. `hold` returns how often a run of it has crashed."""

_RENEW = f"""{EVEN_WHEN_FULL} {NOW}
for n = 2, #ARGV do
    if tonumber(redis.call('ZSCORE', KEYS[1], ARGV[n]) or 0) > 0 then
        redis.call('ZADD', KEYS[1], now + ARGV[1], ARGV[n])
    end
end
"""

# ARGV: the lease, and the overdue tokens.
_RECOVER = f"""{EVEN_WHEN_FULL} {NOW}
local overdue, others = {{}}, {{}}
for n = 2, #ARGV do overdue[ARGV[n]] = true end
for _, range in ipairs({{{{now, '-inf'}}, {{'+inf', now + 2 * ARGV[1]}}}}) do
    for _, token in ipairs(redis.call('ZREVRANGEBYSCORE', KEYS[1], range[1], range[2])) do
        local given_back = tonumber(redis.call('ZSCORE', KEYS[1], token)) == 0
        if given_back or overdue[token] then
            local held = redis.call('HGET', KEYS[2], token)
            local item = held and put_back(held)
            if item and not given_back then redis.call('HINCRBY', KEYS[3], redis.sha1hex(item), 1) end
            redis.call('ZREM', KEYS[1], token)
            redis.call('HDEL', KEYS[2], token)
        else
            others[#others + 1] = token
        end
    end
end
return others
"""


class RedisLeases:
    def __init__(self, client: Any, keys: Sequence[str], put_back: str) -> None:
        """`keys` are the three above, and then the ready ones.

        `put_back` is Lua that pushes what is `held` to the front of its queue, and returns the item.
        """
        self.keys = keys
        self._client = client
        self._renew = client.register_script(_RENEW)
        self._ack = client.register_script(f"{FUNCTIONS} ack(KEYS[1], KEYS[2], KEYS[3], ARGV[1], ARGV[2])")
        self._recover = client.register_script(f"local function put_back(held) {put_back} end {_RECOVER}")

    def renew(self, tokens: Collection[str]) -> None:
        self._renew(self.keys[:1], [timings.lease, *tokens])

    def ack(self, token: str, digest: str) -> None:
        self._ack(self.keys[:3], [token, digest])

    def give_back(self, token: str) -> None:
        self._client.zadd(self.keys[0], {token: 0}, xx=True)

    def recover(self, overdue: Collection[str]) -> list[str]:
        """Requeue what was given back or is `overdue`, and return the other expired tokens. See `Reaper.reap`."""
        return [token.decode() for token in self._recover(self.keys, [timings.lease, *overdue])]

    def count(self) -> int:
        return int(self._client.zcard(self.keys[0]))
