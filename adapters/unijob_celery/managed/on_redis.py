"""`celery+redis://`."""

from collections.abc import Sequence
from functools import partial

from kombu import Connection
from kombu.transport.redis import Channel

from unijob._raw_pipeline import Command
from unijob.adapter import BackendURL, Envelope, Worker, envelope_in
from unijob_celery import message
from unijob_celery.managed.reading import read_on_redis
from unijob_engine.lease_consumer import LeaseConsumer
from unijob_engine.loop import serve
from unijob_engine.redis.engine import RedisEngine
from unijob_engine.redis.format import RedisFormat


def from_url(url: BackendURL, prefix: str | None) -> RedisEngine:
    return RedisEngine(url, prefix, CeleryFormat, _work)


class CeleryFormat(RedisFormat):
    front = "R"

    def ready_key(self, queue: str, priority: int) -> str:
        # kombu's lists, with `priority_steps` of 0 to 9.
        key = f"{self.namespace}:{queue}:ready"
        return key if priority == 0 else f"{key}{Channel.sep}{priority}"

    def pushes(self, key: str, envelopes: Sequence[Envelope]) -> list[Command]:
        queue = self.ready_key(envelopes[0].queue, 0)
        stored = [message.for_redis(message.render(message.describe(each)), queue, each.priority) for each in envelopes]
        return [[b"LPUSH", key.encode(), *stored]]

    def payloads(self, key: str, items: list[bytes]) -> list[str | bytes]:
        return [envelope_in(message.body_on_redis(item)) or item for item in items]


def _work(engine: RedisEngine, worker: Worker) -> None:
    # Only a worker needs these, and they are slow to import.
    from unijob_celery.compat import redis_transport_like
    from unijob_celery.managed.events import EventReporter

    transport = redis_transport_like(engine.client.connection_pool)
    connect = partial(Connection, engine.url.host, port=engine.url.port, transport=transport)
    serve(LeaseConsumer(engine, worker), read_on_redis, EventReporter(engine.namespace, connect))
