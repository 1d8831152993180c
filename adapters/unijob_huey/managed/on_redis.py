"""`huey+redis://`."""

from collections.abc import Sequence

from unijob.adapter import Envelope, Worker
from unijob_engine.redis.engine import RedisAdapter
from unijob_engine.redis.raw_pipeline import Command
from unijob_huey.managed import message
from unijob_huey.managed.worker import work


class HueyOnRedis(RedisAdapter):
    front = "R"

    def ready_key(self, queue: str, priority: int) -> str:
        # RedisHuey's lists. PriorityRedisHuey orders equal jobs by their producers' clocks, and not by arrival.
        return f"huey.redis.{self.key(queue, priority)}"

    def pushes(self, key: str, envelopes: Sequence[Envelope]) -> list[Command]:
        return [[b"LPUSH", key.encode(), *map(message.render, envelopes)]]

    def work(self, worker: Worker) -> None:
        work(self.namespace, self, worker)
