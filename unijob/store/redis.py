"""The store on Redis."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import redis

from unijob import _redis
from unijob._adapter.url import BackendURL
from unijob._lua import EVEN_WHEN_FULL
from unijob._raw_pipeline import RawPipeline, pack
from unijob._redis_rights import missing_rights
from unijob.errors import BrokerError, StoreError
from unijob.store.base import HELD, Store, in_batches
from unijob.store.presence import RedisPresence

T = TypeVar("T")

_REMEMBERED = 1000  # records
_PATIENCE = 2.0  # a send that waits for the store and then for its broker still fails within 10 s

# ARGV: the old value, which is never empty, the new one, and its milliseconds to live.
# It returns 1, or else the value that it has found in place of the old one.
_SWAP = f"""
local found = redis.call('GET', KEYS[1]) or ''
if found ~= ARGV[1] then return found end
{EVEN_WHEN_FULL}
if ARGV[3] == '' then
    redis.call('SET', KEYS[1], ARGV[2])
elseif ARGV[3] == '0' then
    redis.call('DEL', KEYS[1])
else
    redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
end
return 1
"""
# ARGV: entries and their data, in turns.
_ADD = f"""
{EVEN_WHEN_FULL}
for n = 1, #ARGV, 2 do
    if redis.call('ZLEXCOUNT', KEYS[1], '[' .. ARGV[n] .. ' ', '(' .. ARGV[n] .. '!') == 0 then
        redis.call('ZADD', KEYS[1], 0, ARGV[n] .. ' ' .. ARGV[n + 1])
    end
end
"""


class RedisStore(Store):
    """A map is a sorted set whose members are an entry, a space and its data."""

    def __init__(
        self,
        name: str,
        url: BackendURL,
        namespace: str,
        connect: Callable[[], Any],
        key_prefix: Callable[[], str] = lambda: "",
    ) -> None:
        """`key_prefix` gives what a host puts before all its keys. Like `connect`, it may touch the network."""
        self.name = name
        self._own_namespace = namespace
        self._key_prefix = key_prefix
        self._connect = cache(connect)
        self._translating = url.translating(redis.RedisError, OSError, BrokerError, into=StoreError)
        self._raw: RawPipeline | None = None
        self._client: Any = None
        self._last_written: dict[str, bytes] = {}
        self.presence = RedisPresence(self._connect)

    @property
    def _namespace(self) -> str:
        with self._translating:
            return self._key_prefix() + self._own_namespace

    @staticmethod
    def at(url: BackendURL, namespace: str) -> "RedisStore":
        client = _redis.connect(url, url.scheme, _PATIENCE, _PATIENCE)
        return RedisStore(str(url), url, namespace, lambda: client)

    def peek(self, key: str) -> bytes | None:
        with self._talking() as client:
            value: bytes | None = client.get(f"{self._namespace}:{key}")
        return value

    def _swap(self, key: str, old: bytes | None, new: bytes, seconds: float | None) -> bool:
        return self._exchange(key, old or b"", new, seconds) is None

    def change_busy(self, key: str, function: Callable[[bytes | None], tuple[bytes, float | None, T]]) -> T:
        """It starts from what this process last wrote. A write that fails tells what is there, so none has to read."""
        self.vet()
        self._compare_clocks()
        old = self._last_written.pop(key, b"")
        while True:
            new, seconds, value = function(old or None)
            found = self._exchange(key, old, new, seconds)
            if found is None:
                break
            old = found
        if seconds != 0:
            if len(self._last_written) >= _REMEMBERED:
                self._last_written.clear()
            self._last_written[key] = new
        return value

    def _exchange(self, key: str, old: bytes, new: bytes, seconds: float | None) -> bytes | None:
        """Return None once it is written, or else what was found. A record that is not there counts as empty."""
        lasts = b"" if seconds is None else b"%d" % max(math.ceil(seconds * 1000), 0)
        reply = self._run(b"EVAL", _SWAP.encode(), b"1", f"{self._namespace}:{key}".encode(), old, new, lasts)
        return None if reply == 1 else bytes(reply)

    def add_entry(self, name: str, entry: str, data: bytes) -> None:
        self._run(b"EVAL", _ADD.encode(), b"1", self._map_key(name).encode(), entry.encode(), data)

    def add_entries(self, name: str, entries: Mapping[str, bytes]) -> None:
        with self._talking() as client:
            for batch in in_batches(entries):
                client.eval(_ADD, 1, self._map_key(name), *(part for entry in batch for part in entry))

    def remove_map(self, name: str) -> None:
        with self._talking() as client:
            client.unlink(self._map_key(name))

    def first_entries(self, name: str, most: int, after: str = "") -> list[tuple[str, bytes]]:
        with self._talking() as client:
            members = [
                member.partition(b" ") for member in client.zrangebylex(self._map_key(name), f"({after}!", "+", 0, most)
            ]
        return [(entry.decode(), data) for entry, _, data in members]

    def remove_entry(self, name: str, entry: str) -> None:
        self._run(b"ZREMRANGEBYLEX", self._map_key(name).encode(), f"[{entry} ".encode(), f"({entry}!".encode())

    def count_entries(self, name: str | None = None) -> int:
        names = [name] if name else self.map_names()
        with self._talking() as client:
            return sum(client.zcard(self._map_key(each)) for each in names)

    def map_names(self) -> list[str]:
        with self._talking() as client:
            keys = set(client.scan_iter(_starting_with(self._map_key("")), count=10_000))
        names = (key.decode().removeprefix(self._map_key("")) for key in keys)
        return sorted(name for name in names if not name.startswith(HELD))

    def destroy(self) -> None:
        with self._talking() as client:
            for key in client.scan_iter(_starting_with(f"{self._namespace}:"), count=10_000):
                client.delete(key)

    def missing_rights(self) -> list[str]:
        with self._translating:
            return missing_rights(self._connect(), [f"{self._namespace}:format", self._map_key("check")])

    def risks(self) -> list[str]:
        self.vet()
        with self._talking() as client:
            try:
                info = client.info()
            except redis.ResponseError:  # some servers hide it
                info = {}
        risks = []
        policy = str(info.get("maxmemory_policy"))
        if info.get("maxmemory") and policy != "noeviction":
            if policy.startswith("volatile"):  # it evicts only the keys that have a time to live
                lost = "results, locks, the slots of running jobs and a rate's last start"
            else:
                lost = "pauses, cancels, waiting jobs, slots and results"
            risks.append(f"When it is full, Redis may evict {lost} ({policy}). Set maxmemory-policy noeviction.")
        if not info.get("aof_enabled"):
            risks.append("Redis may lose pauses, cancels, waiting jobs and results in a crash. Set appendonly yes.")
        return risks

    def _server_time(self) -> float | None:
        with self._talking() as client, suppress(redis.ResponseError):
            seconds, microseconds = client.time()
            return float(seconds + microseconds / 1e6)
        return None

    def _map_key(self, name: str) -> str:
        return f"{self._namespace}:line:{name}"

    def _run(self, *command: bytes) -> Any:
        """Run a command past redis-py's layers. This is for those that may be paid for every job."""
        with self._translating:
            self._raw = self._raw or RawPipeline(self._connect())
            return self._raw.run([pack(command)])

    @contextmanager
    def _talking(self) -> Iterator[Any]:
        with self._translating:
            self._client = self._client or _redis.DrainingRedis(connection_pool=self._connect().connection_pool)
            yield self._client


def _starting_with(text: str) -> str:
    """Return a pattern for SCAN. A host's key prefix may hold what is a wildcard there."""
    return re.sub(r"[][*?\\]", r"\\\g<0>", text) + "*"
