"""`huey+redis://`."""

from redis.client import Pipeline

from unijob.adapter import Envelope, Worker
from unijob_brokers.redis.adapter import RedisAdapter
from unijob_huey import message
from unijob_huey.worker import work


class HueyOnRedis(RedisAdapter):
    front = "R"

    def ready_key(self, queue: str, priority: int) -> str:
        # RedisHuey's lists. PriorityRedisHuey orders equal jobs by their producers' clocks, and not by arrival.
        return f"huey.redis.{self.key(queue, priority)}"

    def push(self, pipe: Pipeline, envelope: Envelope) -> None:
        pipe.lpush(self.ready_key(envelope.queue, envelope.priority), message.render(envelope))

    def work(self, worker: Worker) -> None:
        work(self.namespace, self, worker)
