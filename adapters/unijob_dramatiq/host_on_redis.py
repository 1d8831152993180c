"""A host's Dramatiq on Redis: its keys, what its workers hold, and its risks."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from dramatiq.brokers.redis import RedisBroker
from dramatiq.common import dq_name, q_name, xq_name
from redis.client import Pipeline

from unijob._raw_pipeline import RawPipeline, pack
from unijob.adapter import (
    Capabilities,
    Counts,
    Envelope,
    Verdict,
    Waiting,
    dead_letters,
)
from unijob_dramatiq.host import DEAD_LETTER_QUEUES, capabilities_of
from unijob_dramatiq.message import BODY_SIZE, bodies, pushes
from unijob_dramatiq.native import content_of, encode
from unijob_engine.redis.client import borrow
from unijob_engine.redis.cursor import Entry, RedisCursor
from unijob_engine.redis.queues import RedisQueues


class HostOnRedis(RedisQueues):
    front = "L"
    body_size = BODY_SIZE

    def __init__(self, broker: RedisBroker) -> None:
        self._broker = broker
        self.url, self.client = borrow("dramatiq", broker.client)
        self.name = str(self.url)
        self.namespace = f"unijob-attached.dramatiq.{broker.namespace}"
        if broker.namespace != "dramatiq":  # with the stock one, no two applications can share a database
            self.store_scope = f"dramatiq {broker.namespace}"
        self._raw = RawPipeline(self.client)

    def send(self, envelopes: Sequence[Envelope]) -> None:
        """Jobs without a delay go past redis-py's pipeline, which takes longer than the rest of a send."""
        if any(envelope.run_at for envelope in envelopes):
            super().send(envelopes)
            return
        queues = {envelope.queue.encode() for envelope in envelopes}
        commands = [[b"MULTI"], [b"SADD", self._queues_key.encode(), *queues]]
        for queue, alike in groupby(envelopes, lambda envelope: envelope.queue):
            commands += pushes(self.ready_key(queue, 0), list(alike), encode)
        commands.append([b"EXEC"])
        with self.talking():
            for reply in self._raw.run([pack(command) for command in commands]):
                if isinstance(reply, Exception):
                    raise reply

    def capabilities(self, queue: str) -> Capabilities:
        fix = "Dramatiq has none on Redis; use RabbitmqBroker(max_priority=9), or a dramatiq+redis:// URL."
        return capabilities_of(queue, priority=False, fix=fix)

    def ready_key(self, queue: str, priority: int) -> str:
        return f"{self._broker.namespace}:{queue}"

    def push(self, pipe: Pipeline, envelope: Envelope) -> None:
        key = self.ready_key(envelope.queue, envelope.priority)
        for command in pushes(key, [envelope], encode):
            pipe.execute_command(*command)

    def read(self, queue: str, key: str, entries: list[Entry]) -> list[Waiting | None]:
        with self.talking() as client:
            found = bodies(client, key, [id for id, _ in entries])
        delayed = key == self._delays(queue)
        return [Waiting(queue, content_of(self._broker, body), delayed) if body else None for body in found]

    def forget(self, key: str, pipe: Pipeline, item: bytes) -> None:
        pipe.execute_command("HDEL", f"{key}.msgs", item)

    def cursors(self, queue: str) -> list[RedisCursor]:
        return [*super().cursors(queue), self.cursor(queue, self._delays(queue), self.front)]

    def queues(self) -> list[str]:
        start = f"{self._broker.namespace}:"
        with self.talking() as client:
            escaped = re.sub(r"(\W)", r"\\\1", start)  # the namespace may hold characters of a glob
            keys = client.scan_iter(f"{escaped}*.msgs", count=10_000)
            theirs = [q_name(key.decode().removeprefix(start).removesuffix(".msgs")) for key in keys]
        return [*super().queues(), *theirs]

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        """A body stays in its hash until it is acknowledged, so those that no list names are in workers."""
        counts = super().counts(queues)
        with self.talking() as client:
            for queue, each in counts.items():
                key = self.ready_key(queue, 0)
                pipe = client.pipeline()
                pipe.hlen(f"{key}.msgs")
                pipe.llen(key)
                pipe.zcard(self.key(queue, "moving"))
                pipe.hlen(f"{self._delays(queue)}.msgs")
                stored, listed, moving, delayed = pipe.execute()
                running = max(stored - listed - moving, 0)
                counts[queue] = replace(each, delayed=each.delayed + delayed, running=running)
        return counts

    def verdict(self, queues: Sequence[str]) -> Verdict:
        with self.talking() as client:
            dead = sum(client.zcard(self.ready_key(xq_name(queue), 0)) for queue in queues)
        return dead_letters(dead, DEAD_LETTER_QUEUES) or Verdict(True)

    def risks(self, queues: Sequence[str]) -> list[str]:
        risks = super().risks(queues)
        if self._broker.maintenance_chance < 100_000:
            risks.append(
                "A killed worker's jobs come back only when another worker happens to do maintenance, which can take "
                "many minutes. Raise RedisBroker(maintenance_chance=...), which is out of a million."
            )
        return risks

    def _delays(self, queue: str) -> str:
        """Give the key of Dramatiq's own delay queue, in which only the host's messages wait."""
        return self.ready_key(dq_name(queue), 0)
