"""`dramatiq+redis://`. Dramatiq's priorities sort only what a worker holds, so each queue is ten Dramatiq queues."""

from collections.abc import Sequence
from functools import partial

from unijob._raw_pipeline import Command
from unijob.adapter import BackendURL, Envelope, Worker, envelope_in
from unijob_dramatiq.message import BODY_SIZE, bodies, pushes, read, render
from unijob_engine.consumer import Delivery
from unijob_engine.lease_consumer import LeaseConsumer
from unijob_engine.loop import serve
from unijob_engine.redis.engine import RedisEngine
from unijob_engine.redis.format import RedisFormat


def from_url(url: BackendURL, prefix: str | None) -> RedisEngine:
    return RedisEngine(url, prefix, DramatiqFormat, _work)


class DramatiqFormat(RedisFormat):
    front = "L"
    body_size = BODY_SIZE
    body = "redis.call('HGET', key .. '.msgs', item)"

    def ready_key(self, queue: str, priority: int) -> str:
        return f"{self.namespace}:{queue}:{priority}"

    def pushes(self, key: str, envelopes: Sequence[Envelope]) -> Sequence[Command]:
        name = f"{envelopes[0].queue}:{envelopes[0].priority}"
        return pushes(key, envelopes, lambda envelope, options: render(envelope, name, options))

    def payloads(self, key: str, items: list[bytes]) -> list[str | bytes | None]:
        return [body and (envelope_in(body) or body) for body in bodies(self.client, key, items)]

    def message(self, key: str, item: bytes) -> bytes:
        return bodies(self.client, key, [item])[0] or b""

    def deletes(self, key: str, item: bytes) -> list[Command]:
        return [[b"HDEL", f"{key}.msgs".encode(), item]]


def _work(engine: RedisEngine, worker: Worker) -> None:
    serve(LeaseConsumer(engine, worker), partial(_read, engine))


def _read(engine: RedisEngine, delivery: Delivery) -> str | None:
    body = delivery.body
    if body is None:
        key = f"{engine.ready_key(delivery.queue, delivery.priority)}.msgs"
        body = engine.ask([b"HGET", key.encode(), delivery.item])
    if body is None:  # its lease ran out, and then its first worker finished it
        return None
    return read(body).args[0]
