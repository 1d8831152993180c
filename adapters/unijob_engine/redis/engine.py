"""The engine on Redis: ten lists for each queue, from which a worker takes jobs under leases."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache, lru_cache
from typing import Any

from redis import RedisError
from redis.client import Pipeline
from redis.exceptions import NoScriptError

from unijob._leases import digest
from unijob._raw_pipeline import Command, RawPipeline, pack
from unijob._timings import timings
from unijob.adapter import BackendURL, Capabilities, Envelope, Parked, Waiting, Worker
from unijob.errors import BrokerError
from unijob_engine.consumer import Delivery
from unijob_engine.managed import CAPABILITIES, namespace_of
from unijob_engine.redis import scripts
from unijob_engine.redis.client import connect
from unijob_engine.redis.cursor import PUT_BACK, Entry
from unijob_engine.redis.format import RedisFormat
from unijob_engine.redis.leases import RedisLeases
from unijob_engine.redis.queues import RedisQueues

_LISTEN = b"4"  # seconds, which have to be fewer than a request may take


class RedisEngine(RedisQueues):
    skips_paused_queues = True

    def __init__(
        self,
        url: BackendURL,
        prefix: str | None,
        format: type[RedisFormat],
        work: "Callable[[RedisEngine, Worker], None]",
    ) -> None:
        self.url, self.name, self.namespace, self.client = url, str(url), namespace_of(url, prefix), connect(url)
        self.format, self._work = format(self.namespace, self.draining), work
        self.front, self.body_size = format.front, format.body_size
        self._translating = url.translating(RedisError, OSError)
        self._raw = RawPipeline(self.client)
        self._place, self._leases = cache(self._find_place), cache(self._leases_of)
        self._noting = lru_cache(1000)(lambda queue: pack([b"SADD", self._queues_key.encode(), queue.encode()]))
        self._ringing = lru_cache(1000)(lambda queue: pack(self._ring(queue)))

    def capabilities(self, queue: str) -> Capabilities:
        return CAPABILITIES

    def work(self, worker: Worker) -> None:
        self._work(self, worker)

    def ready_key(self, queue: str, priority: int) -> str:
        return self.format.ready_key(queue, priority)

    def push(self, pipe: Pipeline, envelope: Envelope) -> None:
        for command in self.format.pushes(self.ready_key(envelope.queue, envelope.priority), [envelope]):
            pipe.execute_command(*command)
        pipe.execute_command(*self._ring(envelope.queue))

    def hold(self, pipe: Pipeline, envelope: Envelope, due: float) -> None:
        super().hold(pipe, envelope, due)
        pipe.execute_command(*self._ring(envelope.queue))

    def forget(self, key: str, pipe: Pipeline, item: bytes) -> None:
        for command in self.format.deletes(key, item):
            pipe.execute_command(*command)

    def on_park(self, pipe: Pipeline, field: str, parked: Parked) -> None:
        self.format.on_park(pipe, field, parked)

    def on_unpark(self, pipe: Pipeline, field: str, parked: Parked) -> None:
        self.format.on_unpark(pipe, field, parked)

    def send(self, envelopes: Sequence[Envelope]) -> None:
        """In no transaction, since each command leaves the keys in a state that workers can use."""
        ready: dict[tuple[str, int], list[Envelope]] = defaultdict(list)
        delayed: dict[str, list[bytes]] = defaultdict(list)
        for envelope in envelopes:
            if envelope.run_at and (due := envelope.run_at.timestamp()) > time.time():
                delayed[envelope.queue] += repr(due).encode(), envelope.dumps().encode()
            else:
                ready[envelope.queue, envelope.priority].append(envelope)
        packed: list[bytes] = []
        for (queue, priority), group in ready.items():
            packed += self._noting(queue), *map(pack, self.format.pushes(self.ready_key(queue, priority), group))
        for queue, members in delayed.items():
            packed += self._noting(queue), pack([b"ZADD", self.key(queue, "delayed").encode(), *members])
        if packed:
            self._run([*packed, *map(self._ringing, {envelope.queue for envelope in envelopes})])

    def read(self, queue: str, key: str, entries: list[Entry]) -> Sequence[Waiting | None]:
        with self.talking():
            payloads = self.format.payloads(key, [item for item, _ in entries])
        return [None if payload is None else Waiting(queue, payload) for payload in payloads]

    def prefixes(self) -> list[str]:
        with self.talking() as client:
            keys = {key.decode() for key in client.scan_iter(f"{self.namespace}.*:queues", count=10_000)}
        return [key.removeprefix(f"{self.namespace}.").partition(":")[0] for key in keys]

    def destroy(self) -> None:
        self.sweep_parked(lambda parked: True)
        with self.talking() as client:
            for queue in self.queues():
                client.delete(self.key(queue, "delayed"), self.key(queue, "bell"))
                for token in client.zrange(self.key(queue, "leases"), 0, -1):
                    client.zadd(self.key(queue, "leases"), {token: 0})
                self.requeue_due([queue], ())
                delivery = self.ack_and_fetch(None, [queue])
                while delivery:
                    delivery = self.ack_and_fetch(delivery, [queue])
            client.delete(self._queues_key)
            self.format.destroy()

    # A worker's `LeaseStorage`.

    def message(self, delivery: Delivery) -> bytes:
        with self.talking():
            return self.format.message(self.ready_key(delivery.queue, delivery.priority), delivery.item)

    def ack_and_fetch(self, done: Delivery | None, queues: Sequence[str]) -> Delivery | None:
        token, packed = os.urandom(12).hex(), []
        finished = [b""] * 3
        if done:
            packed = list(map(pack, self.format.deletes(self.ready_key(done.queue, done.priority), done.item)))
            finished = [self.key(done.queue, "").encode(), done.token.encode(), digest(done.item).encode()]
        places = [part for queue in queues for part in self._place(queue)]
        reply = self._script(
            scripts.ACK_AND_FETCH,
            [*finished, token.encode(), self.front.encode(), b"%f" % timings.lease, *places],
            packed,
        )
        if not reply:
            return None
        place, priority, crashes, item = reply.split(b" ", 3)
        return Delivery(queues[int(place)], int(priority), token, item, int(crashes))

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        with self.talking():
            for queue in {delivery.queue for delivery in deliveries}:
                self._leases(queue).renew([each.token for each in deliveries if each.queue == queue])

    def expire(self, delivery: Delivery) -> None:
        with self.talking():
            self._leases(delivery.queue).give_back(delivery.token)

    def requeue_due(self, queues: Sequence[str], overdue: Collection[str]) -> list[str]:
        keys = self._timed_sets(queues)
        expired: list[str] = []
        for place in self._script(scripts.LOOK, [b"%f" % time.time(), b"%f" % timings.lease, *map(str.encode, keys)]):
            queue = queues[place // 3]
            with self.talking() as client:
                if place % 3 == 0:
                    expired += self._leases(queue).recover(overdue)
                elif place % 3 == 1:
                    self._promote(queue)
                else:
                    client.eval(PUT_BACK, 1, keys[place], time.time())
        return expired

    # A worker's `Bell`. A queue's is a sorted set with one member at the most.

    def expects(self, queues: Sequence[str], seconds: float) -> bool:
        ready = [key for queue in queues for key in self._ready_keys(queue)]
        numbers = [b"%f" % (time.time() + seconds), b"%f" % timings.lease, b"%d" % len(ready)]
        return bool(self._script(scripts.EXPECTS, [*numbers, *map(str.encode, ready + self._timed_sets(queues))]))

    def wait_for_ring(self, queues: Sequence[str]) -> str | None:
        bells = {self.key(queue, "bell").encode(): queue for queue in queues}
        rung = self.ask([b"BZPOPMIN", *bells, _LISTEN])
        return bells[rung[0]] if rung else None

    def ring(self, queue: str) -> None:
        with self.talking() as client:
            client.execute_command(*self._ring(queue))

    def _ring(self, queue: str) -> Command:
        return [b"ZADD", self.key(queue, "bell").encode(), b"0", b"ring"]

    def _timed_sets(self, queues: Sequence[str]) -> list[str]:
        return [self.key(queue, kind) for queue in queues for kind in ("leases", "delayed", "moving")]

    def ask(self, command: Command) -> Any:
        return self._run([pack(command)])

    def _leases_of(self, queue: str) -> RedisLeases:
        keys = [self.key(queue, kind) for kind in ("leases", "held", "crashes")] + self._ready_keys(queue)
        push = f"redis.call('{self.front}PUSH', KEYS[4 + string.sub(held, 1, 1)], string.sub(held, 2))"
        return RedisLeases(self.draining, keys, f"{push} return string.sub(held, 2)")

    def _find_place(self, queue: str) -> tuple[bytes, bytes, bytes]:
        """How its own keys start, its first list, and how its other lists start."""
        return self.key(queue, "").encode(), self.ready_key(queue, 0).encode(), self.ready_key(queue, 1)[:-1].encode()

    def _script(self, script: str, arguments: list[bytes], before: Sequence[bytes] = ()) -> Any:
        try:
            return self._run([*before, pack([b"EVALSHA", _sha(script), b"0", *arguments])])
        except BrokerError as error:
            if not isinstance(error.__context__, NoScriptError):
                raise
        return self._run([pack([b"EVAL", script.encode(), b"0", *arguments])])

    def _run(self, packed: list[bytes]) -> Any:
        with self._translating if self._vetted else self.talking():
            return self._raw.run(packed)


@cache
def _sha(script: str) -> bytes:
    return digest(script.encode()).encode()
