"""A Redis set-up from a URL: ten lists for each queue, which a worker's consumer deliveries from under leases."""

import os
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from typing import Any

from redis import RedisError
from redis.client import Pipeline
from redis.exceptions import NoScriptError

from unijob._adapter.peeking import envelope_in
from unijob._timings import timings
from unijob.adapter import PRIORITIES, BackendURL, Envelope, Waiting
from unijob.errors import BrokerError
from unijob_engine.consumer import Delivery
from unijob_engine.leases import digest
from unijob_engine.managed import ManagedAdapter
from unijob_engine.redis import scripts
from unijob_engine.redis.client import connect
from unijob_engine.redis.cursor import PUT_BACK, Entry
from unijob_engine.redis.queues import RedisQueues
from unijob_engine.redis.raw_pipeline import Command, RawPipeline, pack


class RedisAdapter(ManagedAdapter, RedisQueues):
    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        super().__init__(url, prefix)
        self.client = connect(url)
        self._translating = url.translating(RedisError, OSError)
        self._raw = RawPipeline(self.client)
        self._renew, self._recover = map(self.client.register_script, (scripts.RENEW, scripts.RECOVER))
        self._place = cache(self._find_place)
        self._noting = lru_cache(1000)(lambda queue: pack([b"SADD", self._queues_key.encode(), queue.encode()]))

    @abstractmethod
    def pushes(self, key: str, envelopes: Sequence[Envelope]) -> Sequence[Command]:
        """The commands that enqueue them on that list, as the backend would."""

    def forgets(self, key: str, item: bytes) -> Sequence[Command]:
        """The commands that delete what the backend stores of an item outside its list."""
        return ()

    def forget(self, key: str, pipe: Pipeline, item: bytes) -> None:
        for command in self.forgets(key, item):
            pipe.execute_command(*command)

    def push(self, pipe: Pipeline, envelope: Envelope) -> None:
        for command in self.pushes(self.ready_key(envelope.queue, envelope.priority), [envelope]):
            pipe.execute_command(*command)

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
            packed += self._noting(queue), *map(pack, self.pushes(self.ready_key(queue, priority), group))
        for queue, members in delayed.items():
            packed += self._noting(queue), pack([b"ZADD", self.key(queue, "delayed").encode(), *members])
        if packed:
            self._run(packed)

    def read(self, queue: str, key: str, entries: list[Entry]) -> Sequence[Waiting | None]:
        return [Waiting(queue, envelope_in(item) or item) for item, _ in entries]

    def prefixes(self) -> list[str]:
        with self.talking() as client:
            keys = {key.decode() for key in client.scan_iter(f"{self.namespace}.*:queues", count=10_000)}
        return [key.removeprefix(f"{self.namespace}.").partition(":")[0] for key in keys]

    def destroy(self) -> None:
        self.sweep_parked(lambda parked: True)
        with self.talking() as client:
            for queue in self.queues():
                client.delete(self.key(queue, "delayed"))
                for token in client.zrange(self.key(queue, "leases"), 0, -1):
                    client.zadd(self.key(queue, "leases"), {token: 0})
                self.requeue_due([queue], ())
                delivery = self.ack_and_fetch(None, [queue])
                while delivery:
                    delivery = self.ack_and_fetch(delivery, [queue])
            client.delete(self._queues_key)

    # The store of a worker's consumer.

    def message(self, delivery: Delivery) -> bytes:
        return delivery.item

    def ack_and_fetch(self, done: Delivery | None, queues: Sequence[str]) -> Delivery | None:
        token, packed = os.urandom(12).hex(), []
        finished = [b""] * 3
        if done:
            packed = list(map(pack, self.forgets(self.ready_key(done.queue, done.priority), done.item)))
            finished = [self.key(done.queue, "").encode(), done.token.encode(), digest(done.item).encode()]
        places = [part for queue in queues for part in self._place(queue)]
        reply = self._script(
            scripts.EXCHANGE, [*finished, token.encode(), self.front.encode(), b"%f" % timings.lease, *places], packed
        )
        if not reply:
            return None
        place, priority, crashes, item = reply.split(b" ", 3)
        return Delivery(queues[int(place)], int(priority), token, item, int(crashes))

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        with self.talking():
            self._renew(
                [self.key(each.queue, "leases") for each in deliveries],
                [*(each.token for each in deliveries), timings.lease],
            )

    def expire(self, delivery: Delivery) -> None:
        with self.talking() as client:
            client.zadd(self.key(delivery.queue, "leases"), {delivery.token: 0}, xx=True)

    def requeue_due(self, queues: Sequence[str], overdue: Collection[str]) -> list[str]:
        keys = [self.key(queue, kind) for queue in queues for kind in ("leases", "delayed", "moving")]
        expired: list[str] = []
        for place in self._script(scripts.LOOK, [b"%f" % time.time(), b"%f" % timings.lease, *map(str.encode, keys)]):
            queue = queues[place // 3]
            with self.talking() as client:
                if place % 3 == 0:
                    lists = [self.ready_key(queue, priority) for priority in PRIORITIES]
                    own = [self.key(queue, kind) for kind in ("leases", "held", "crashes")]
                    others = self._recover([*own, *lists], [f"{self.front}PUSH", timings.lease, *overdue])
                    expired += map(bytes.decode, others)
                elif place % 3 == 1:
                    self._promote(queue)
                else:
                    client.eval(PUT_BACK, 1, keys[place], time.time())
        return expired

    def ask(self, command: Command) -> Any:
        return self._run([pack(command)])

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
