"""`dramatiq+redis://`. Dramatiq's priorities sort only what a worker holds, so each queue is ten Dramatiq queues."""

from collections.abc import Sequence

from unijob._adapter.peeking import envelope_in
from unijob.adapter import Envelope, Waiting, Worker
from unijob_dramatiq.managed.worker import work
from unijob_dramatiq.message import BODY_SIZE, bodies, pushes, render
from unijob_engine.consumer import Delivery
from unijob_engine.lease_consumer import LeaseConsumer
from unijob_engine.redis.cursor import Entry
from unijob_engine.redis.engine import RedisAdapter
from unijob_engine.redis.raw_pipeline import Command


class DramatiqOnRedis(RedisAdapter):
    front = "L"
    body_size = BODY_SIZE

    def ready_key(self, queue: str, priority: int) -> str:
        return self.key(queue, priority)

    def pushes(self, key: str, envelopes: Sequence[Envelope]) -> list[Command]:
        name = f"{envelopes[0].queue}:{envelopes[0].priority}"
        return pushes(key, envelopes, lambda envelope, options: render(envelope, name, options))

    def read(self, queue: str, key: str, entries: list[Entry]) -> list[Waiting | None]:
        with self.talking() as client:
            return [body and Waiting(queue, envelope_in(body) or body) for body in bodies(client, key, entries)]

    def forgets(self, key: str, item: bytes) -> list[Command]:
        return [[b"HDEL", f"{key}.msgs".encode(), item]]

    def message(self, delivery: Delivery) -> bytes:
        return self._body(delivery) or b""

    def work(self, worker: Worker) -> None:
        with LeaseConsumer(self, worker) as consumer:
            work(consumer, self._body)

    def _body(self, delivery: Delivery) -> bytes | None:
        """There is none if its lease ran out, and then its first worker finished it."""
        body: bytes | None = self.ask(
            [b"HGET", f"{self.ready_key(delivery.queue, delivery.priority)}.msgs".encode(), delivery.item]
        )
        return body
