"""A Redis client that gives up in time and never sends twice."""

import re
from collections.abc import Hashable, Iterator
from typing import Any
from urllib.parse import urlencode

import redis

from unijob.adapter import BackendURL
from unijob.errors import ConfigurationError
from unijob_brokers.reach import ANSWER_TIMEOUT, CONNECT_TIMEOUT, machine, url_of

# These would change what replies look like, repeat a send that may have arrived, or wait longer than a send may.
_OURS_TO_SET = {
    "socket_timeout",
    "socket_connect_timeout",
    "decode_responses",
    "encoding",
    "retry",
    "retry_on_error",
    "retry_on_timeout",
}
_FIELDS = """
local cursor, pairs = unpack(redis.call('HSCAN', KEYS[1], ARGV[1], 'MATCH', ARGV[2], 'COUNT', 1000))
local reply = {cursor}
for n = 1, #pairs, 2 do reply[#reply + 1] = pairs[n] end
return reply"""


def connect(url: BackendURL) -> redis.Redis:
    """A client for the URL. It opens its connections when first used, and anew after a fork."""
    if not re.fullmatch(r"(/[0-9]*/?)?", url.path):
        raise ConfigurationError(f"{url} has no database number as its path; write it as {url.scheme}://host:6379/0")
    if refused := _OURS_TO_SET & url.query.keys():
        raise ConfigurationError(f"{url}: unijob sets {', '.join(sorted(refused))} itself; remove it from the URL.")
    # Celery's documents spell these values CERT_REQUIRED, CERT_OPTIONAL and CERT_NONE.
    query = {k: v.lower().removeprefix("cert_") if k == "ssl_cert_reqs" else v for k, v in url.query.items()}
    try:
        pool = redis.ConnectionPool.from_url(
            f"{url.broker}://{url.location.partition('?')[0]}?{urlencode(query)}",
            socket_connect_timeout=CONNECT_TIMEOUT,
            socket_timeout=ANSWER_TIMEOUT,
            socket_keepalive=True,
            max_connections=2**31,
        )
        pool.connection_class(**pool.connection_kwargs)  # finds a misspelt option, without connecting
    except (TypeError, ValueError, redis.RedisError) as error:
        raise ConfigurationError(f"{url} has an option that redis-py rejects: {url.scrub(str(error))}") from None
    return redis.Redis(connection_pool=pool)


def url_for(backend: str, client: redis.Redis) -> BackendURL:
    if not hasattr(client, "connection_pool"):
        raise ConfigurationError("unijob cannot use a Redis Cluster; give a client for a single server, or Sentinel.")
    at = client.connection_pool.connection_kwargs
    place = at.get("host") or getattr(client.connection_pool, "service_name", "localhost")
    return url_of(f"{backend}+redis", place, at.get("port"), at.get("password"), str(at.get("db", 0)))


def borrow(backend: str, theirs: redis.Redis) -> tuple[BackendURL, redis.Redis]:
    """A client for the same server as a host's, on connections of its own that give up in time."""
    url, pool = url_for(backend, theirs), theirs.connection_pool
    settings = pool.connection_kwargs
    if type(pool) not in (redis.ConnectionPool, redis.BlockingConnectionPool):
        return url, theirs  # Sentinel's pool cannot be copied
    ours = {name: value for name, value in settings.items() if name not in _OURS_TO_SET and not _is_derived(name)}
    ours |= {"socket_timeout": ANSWER_TIMEOUT, "socket_connect_timeout": CONNECT_TIMEOUT}
    return url, redis.Redis(connection_pool=redis.ConnectionPool(pool.connection_class, 2**31, **ours))


def place_of(client: redis.Redis) -> Hashable:
    at = client.connection_pool.connection_kwargs
    server = at.get("path") or getattr(client.connection_pool, "service_name", None)
    return server or machine(at.get("host", "localhost")), int(at.get("port") or 6379), int(at.get("db") or 0)


def _is_derived(setting: str) -> bool:
    """A pool adds these to its settings by itself, and they are tied to it."""
    return setting.startswith(("orig_", "maint_", "himport_"))


def durability_risks(client: Any) -> list[str]:
    """Read from INFO, since managed servers block CONFIG."""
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
    """A hash's, in pages and without their values. HSCAN itself can leave those out only from Redis 7.4."""
    cursor = None
    while cursor != b"0":
        cursor, *fields = client.eval(_FIELDS, 1, key, cursor or 0, pattern)
        yield from map(bytes.decode, fields)
