"""A host's Dramatiq broker, read as capabilities, key names and risks.

Messages are written as the broker would write them, but not by it: its `enqueue` makes a worker consume the queue
that it sends to. Delayed ones are held by unijob, since in Dramatiq's delay queues distant jobs block near ones.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.brokers.redis import RedisBroker
from dramatiq.common import dq_name, q_name, xq_name
from redis.client import Pipeline

from unijob.adapter import (
    PRIORITIES,
    Capabilities,
    Counts,
    Envelope,
    Native,
    TimeoutLevel,
    Verdict,
    Waiting,
    dead_letters,
)
from unijob_dramatiq.compat import queue_arguments
from unijob_dramatiq.message import BODY_SIZE, bodies, pushes
from unijob_dramatiq.native import content_of, encode
from unijob_engine.rabbitmq.address import Address
from unijob_engine.rabbitmq.connection import Connection, body_of
from unijob_engine.rabbitmq.queues import CONSUMER_TIMEOUT_RISK, RabbitMQQueues
from unijob_engine.rabbitmq.topology import HostTopology, sizes
from unijob_engine.redis.client import borrow
from unijob_engine.redis.cursor import Entry, RedisCursor
from unijob_engine.redis.queues import RedisQueues
from unijob_engine.timeouts import url_of

_RESERVED = (".DQ", ".XQ", ".msgs")
_DEAD = "Dramatiq's .XQ queues"
_ENDLESS = (
    "Dramatiq counts no deliveries, so a job that kills its process stops the worker and comes back without end. "
    "No setting mends this; a dramatiq+redis:// or dramatiq+amqp:// URL does."
)


def _capabilities(queue: str, *, priority: bool, fix: str) -> Capabilities:
    return Capabilities(
        queue=not queue.endswith(_RESERVED),
        priority=priority,
        timeout=TimeoutLevel.PYTHON,
        supplied=frozenset({"delay", "timeout", "retry"}),
        fixes={"queue": f"Dramatiq keeps names that end in {', '.join(_RESERVED)} for itself.", "priority": fix},
    )


def _address(at: Any) -> Address:
    secure = at.ssl_options
    tls = {"context": secure.context, "server_hostname": secure.server_hostname or at.host} if secure else False
    return Address(at.host, at.port, at.credentials.username, at.credentials.password, at.virtual_host, 0, tls)


class HostOnRedis(RedisQueues):
    front = "L"
    body_size = BODY_SIZE

    def __init__(self, broker: RedisBroker) -> None:
        self._broker = broker
        self.url, self.client = borrow("dramatiq", broker.client)
        self.name = str(self.url)
        self.namespace = f"unijob-attached.dramatiq.{broker.namespace}"
        self.store_scope = "" if broker.namespace == "dramatiq" else f"dramatiq {broker.namespace}"

    def capabilities(self, queue: str) -> Capabilities:
        fix = "Dramatiq has none on Redis; use RabbitmqBroker(max_priority=9), or a dramatiq+redis:// URL."
        return _capabilities(queue, priority=False, fix=fix)

    def ready_key(self, queue: str, priority: int) -> str:
        return f"{self._broker.namespace}:{queue}"

    def push(self, pipe: Pipeline, envelope: Envelope) -> None:
        key = self.ready_key(envelope.queue, envelope.priority)
        for command in pushes(key, [envelope], partial(encode, self._broker)):
            pipe.execute_command(*command)

    def read(self, queue: str, key: str, entries: list[Entry]) -> list[Waiting | None]:
        with self.talking() as client:
            found = bodies(client, key, [id for id, _ in entries])
        return [body and Waiting(queue, content_of(self._broker, body), key == self._delays(queue)) for body in found]

    def forget(self, key: str, pipe: Pipeline, item: bytes) -> None:
        pipe.execute_command("HDEL", f"{key}.msgs", item)

    def cursors(self, queue: str) -> list[RedisCursor]:
        return [*super().cursors(queue), self.cursor(queue, self._delays(queue), self.front)]

    def queues(self) -> list[str]:
        start = f"{self._broker.namespace}:"
        with self.talking() as client:
            keys = client.scan_iter(re.sub(r"(\W)", r"\\\1", start) + "*.msgs", count=10_000)
            theirs = [q_name(key.decode().removeprefix(start).removesuffix(".msgs")) for key in keys]
        return [*super().queues(), *theirs]

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        """A body stays in its hash until it is acknowledged, so those that no list names are in workers."""
        counts = super().counts(queues)
        with self.talking() as client:
            for queue, each in counts.items():
                key, pipe = self.ready_key(queue, 0), client.pipeline()
                pipe.hlen(f"{key}.msgs").llen(key).zcard(self.key(queue, "moving")).hlen(f"{self._delays(queue)}.msgs")
                stored, listed, moving, delayed = pipe.execute()
                running = max(stored - listed - moving, 0)
                counts[queue] = replace(each, delayed=each.delayed + delayed, running=running)
        return counts

    def verdict(self, queues: Sequence[str]) -> Verdict:
        with self.talking() as client:
            dead = sum(client.zcard(self.ready_key(xq_name(queue), 0)) for queue in queues)
        return dead_letters(dead, _DEAD) or Verdict(True)

    def _delays(self, queue: str) -> str:
        return self.ready_key(dq_name(queue), 0)

    def risks(self, queues: Sequence[str]) -> list[str]:
        slow = (
            "A killed worker's jobs come back only when another worker happens to do maintenance, which can take many "
            "minutes. Raise RedisBroker(maintenance_chance=...), which is out of a million."
        )
        return [*super().risks(queues), _ENDLESS, *([slow] if self._broker.maintenance_chance < 100_000 else [])]


class HostOnRabbitMQ(RabbitMQQueues):
    def __init__(self, broker: RabbitmqBroker) -> None:
        self._broker = broker
        nodes = broker.parameters if isinstance(broker.parameters, list) else [broker.parameters]
        addresses = [_address(node) for node in nodes]
        url = url_of("dramatiq+amqp", addresses[0].host, addresses[0].port, addresses[0].password, addresses[0].vhost)
        super().__init__(url, addresses, HostTopology("unijob-attached.dramatiq", str, self._declare))
        self.name = str(url)

    def capabilities(self, queue: str) -> Capabilities:
        fix = (
            "Set RabbitmqBroker(max_priority=9). "
            "RabbitMQ cannot add that to queues that exist: drain and delete them, or use new names."
        )
        return _capabilities(queue, priority=(self._broker.max_priority or 0) >= max(PRIORITIES), fix=fix)

    def render(self, envelope: Envelope) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
        return encode(self._broker, envelope, {}), {}, {}

    def content(self, message: Any) -> str | Callable[[], Native | str]:
        return content_of(self._broker, body_of(message))

    def own_delays(self, queue: str) -> list[str]:
        return [dq_name(queue)]

    def queues(self) -> list[str]:
        return [*super().queues(), *self._broker.get_declared_queues()]

    def verdict(self, queues: Sequence[str]) -> Verdict:
        with self.pool.acquire() as connection:
            dead = sum(filter(None, sizes(connection, map(xq_name, queues)).values()))
        return dead_letters(dead, _DEAD) or super().verdict(queues)

    def risks(self, queues: Sequence[str]) -> list[str]:
        return [_ENDLESS, CONSUMER_TIMEOUT_RISK]

    def _declare(self, connection: Connection, queue: str) -> None:
        arguments = queue_arguments(self._broker, queue)
        connection.channel.queue_declare(queue, durable=True, auto_delete=False, arguments=arguments)
