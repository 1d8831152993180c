"""`rq+redis://`."""

from unijob.adapter import BackendURL
from unijob_engine.redis.engine import RedisEngine
from unijob_rq.managed.format import RQFormat
from unijob_rq.managed.worker import work


def from_url(url: BackendURL, prefix: str | None) -> RedisEngine:
    return RedisEngine(url, prefix, RQFormat, work)
