"""`celery+redis://`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
from kombu import Connection
from kombu.transport.redis import Channel, Transport

from unijob._adapter.peeking import envelope_in
from unijob.adapter import Envelope, Waiting, Worker
from unijob_celery import message
from unijob_engine.consumer import Delivery
from unijob_engine.lease_consumer import LeaseConsumer
from unijob_engine.redis.cursor import Entry
from unijob_engine.redis.engine import RedisAdapter
from unijob_engine.redis.raw_pipeline import Command


class CeleryOnRedis(RedisAdapter):
    front = "R"
    can = replace(RedisAdapter.can, supplied=RedisAdapter.can.supplied - {"priority"})

    def ready_key(self, queue: str, priority: int) -> str:
        # kombu's lists, with `priority_steps` of 0 to 9.
        return self._celery_queue(queue) + (f"{Channel.sep}{priority}" if priority else "")

    def pushes(self, key: str, envelopes: Sequence[Envelope]) -> list[Command]:
        queue = self._celery_queue(envelopes[0].queue)
        stored = [
            message.for_redis(message.render(message.describe(each, queue)), queue, each.priority) for each in envelopes
        ]
        return [[b"LPUSH", key.encode(), *stored]]

    def read(self, queue: str, key: str, entries: list[Entry]) -> list[Waiting]:
        return [Waiting(queue, envelope_in(message.body_on_redis(item)) or item) for item, _ in entries]

    def work(self, worker: Worker) -> None:
        from unijob_celery.managed.worker import work

        with LeaseConsumer(self, worker) as consumer:
            work(self.namespace, consumer, _read, self._connect)

    def _celery_queue(self, queue: str) -> str:
        return self.key(queue, "ready")

    def _connect(self) -> Any:
        ours = self.client.connection_pool

        class OnOurServer(Channel):
            def _get_pool(self, asynchronous: bool = False) -> Any:
                """A pool of its own, since kombu disconnects it, but with the settings that the URL gave ours."""
                self.keyprefix_fanout = Channel.keyprefix_fanout.format(db=ours.connection_kwargs.get("db", 0))
                return type(ours)(ours.connection_class, ours.max_connections, **ours.connection_kwargs)

        return Connection(
            self.url.host, port=self.url.port, transport=type("Redis", (Transport,), {"Channel": OnOurServer})
        )


def _read(channel: Any, delivery: Delivery) -> Any:
    delivered = channel.Message(msgspec.json.decode(delivery.item), channel=channel)
    delivered.delivery_tag = delivery
    return delivered
