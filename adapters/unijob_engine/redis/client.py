"""Connecting to Redis, and asking it about itself."""

from collections.abc import Hashable, Iterator
from typing import Any

import redis

from unijob import _redis
from unijob.adapter import BackendURL
from unijob.errors import ConfigurationError
from unijob_engine.timeouts import ANSWER_TIMEOUT, CONNECT_TIMEOUT, machine, url_of

_FIELDS = """
local cursor, pairs = unpack(redis.call('HSCAN', KEYS[1], ARGV[1], 'MATCH', ARGV[2], 'COUNT', 1000))
local reply = {cursor}
for n = 1, #pairs, 2 do reply[#reply + 1] = pairs[n] end
return reply"""


def connect(url: BackendURL) -> redis.Redis:
    return _redis.connect(url, url.broker, CONNECT_TIMEOUT, ANSWER_TIMEOUT)


def url_for(backend: str, client: redis.Redis) -> BackendURL:
    if not hasattr(client, "connection_pool"):
        raise ConfigurationError("unijob cannot use a Redis Cluster; give a client for a single server, or Sentinel.")
    at = client.connection_pool.connection_kwargs
    if "path" in at:
        return url_of(f"{backend}+unix", "", None, at.get("password"), at["path"])
    place = at.get("host") or getattr(client.connection_pool, "service_name", "localhost")
    return url_of(f"{backend}+redis", place, at.get("port"), at.get("password"), str(at.get("db", 0)))


def borrow(backend: str, theirs: redis.Redis) -> tuple[BackendURL, redis.Redis]:
    """A client for the same server as a host's, on connections of its own that give up in time."""
    return url_for(backend, theirs), _redis.copy_of(theirs, CONNECT_TIMEOUT, ANSWER_TIMEOUT)


def place_of(client: redis.Redis) -> Hashable:
    at = client.connection_pool.connection_kwargs
    socket_or_service = at.get("path") or getattr(client.connection_pool, "service_name", None)
    server = socket_or_service or machine(at.get("host", "localhost"))
    return server, int(at.get("port") or 6379), int(at.get("db") or 0)


def durability_risks(client: Any) -> list[str]:
    """The settings by which this server can lose jobs. They are read from INFO, since managed servers block CONFIG."""
    try:
        info = client.info()
    except redis.ResponseError:
        return ["Redis hides INFO, so make sure yourself that it has appendonly yes and maxmemory-policy noeviction."]
    risks = []
    if not info.get("aof_enabled"):
        risks.append(
            "Redis has no append-only file, so a crash loses the jobs since its last snapshot. Set appendonly yes."
        )
    if info.get("maxmemory") and str(info.get("maxmemory_policy")).startswith("allkeys"):
        risks.append(
            f"Redis evicts queues when it is full ({info['maxmemory_policy']}). Set maxmemory-policy noeviction."
        )
    return risks


def fields_of(client: Any, key: str, pattern: str = "*") -> Iterator[str]:
    """A hash's fields, read in pages and without their values. HSCAN itself can leave those out only from Redis 7.4."""
    cursor = None
    while cursor != b"0":
        cursor, *fields = client.eval(_FIELDS, 1, key, cursor or 0, pattern)
        yield from map(bytes.decode, fields)


def draining(client: redis.Redis) -> redis.Redis:
    return _redis.DrainingRedis(connection_pool=client.connection_pool)


is_read_only = _redis.is_read_only
