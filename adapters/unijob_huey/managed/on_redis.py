"""`huey+redis://`."""

from collections.abc import Sequence

from unijob._raw_pipeline import Command
from unijob.adapter import BackendURL, Envelope, Worker
from unijob_engine.lease_consumer import LeaseConsumer
from unijob_engine.loop import serve
from unijob_engine.redis.engine import RedisEngine
from unijob_engine.redis.format import RedisFormat
from unijob_huey.managed import message


def from_url(url: BackendURL, prefix: str | None) -> RedisEngine:
    return RedisEngine(url, prefix, HueyFormat, _work)


class HueyFormat(RedisFormat):
    front = "R"

    def ready_key(self, queue: str, priority: int) -> str:
        # RedisHuey's lists. PriorityRedisHuey orders equal jobs by their producers' clocks, and not by arrival.
        return f"huey.redis.{self.namespace}:{queue}:{priority}"

    def pushes(self, key: str, envelopes: Sequence[Envelope]) -> list[Command]:
        return [[b"LPUSH", key.encode(), *map(message.render, envelopes)]]


def _work(engine: RedisEngine, worker: Worker) -> None:
    serve(LeaseConsumer(engine, worker), message.read)
