"""A host's Celery settings, read as capabilities, key names and risks.

Messages go straight to the named queue, so `task_routes` does not apply. Delayed ones are held by unijob: Celery's
wait in a worker, where a visibility timeout duplicates them and a consumer timeout stops the worker.
"""

from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import redis
from celery import Celery
from kombu.transport.base import to_rabbitmq_queue_arguments
from kombu.transport.redis import Channel
from redis.client import Pipeline

from unijob.adapter import CLEAN_UP_TIME, DEFAULT_QUEUE, PRIORITIES, Capabilities, Envelope, TimeoutLevel
from unijob_brokers.rabbitmq.address import Address
from unijob_brokers.rabbitmq.link import Link
from unijob_brokers.rabbitmq.queues import CONSUMER_TIMEOUT_RISK, RabbitMQQueues
from unijob_brokers.rabbitmq.topology import HostTopology
from unijob_brokers.reach import ANSWER_TIMEOUT, CONNECT_TIMEOUT, url_of
from unijob_brokers.redis.queues import RedisQueues
from unijob_celery import message

_SUPPLIED = frozenset({"delay", "timeout", "retry"})


def queue_name(app: Celery, queue: str) -> str:
    return str(app.conf.task_default_queue) if queue == DEFAULT_QUEUE else queue


def _namespace(app: Celery) -> str:
    return f"unijob-attached.celery.{app.conf.task_default_queue}"


def _nodes(app: Celery, connection: Any, **options: Any) -> list[Any]:
    """A connection for each of the host's failover URLs. Sentinel's are one broker."""
    urls = [None] if connection.transport_cls == "sentinel" else connection.alt or [None]
    return [app.connection_for_write(url, **options) for url in urls]


def _capabilities(app: Celery, queue: str, *, priority: bool, fix: str) -> Capabilities:
    return Capabilities(
        queue=app.conf.task_create_missing_queues or queue_name(app, queue) in app.amqp.queues,
        priority=priority,
        timeout=TimeoutLevel.PYTHON,  # the pool is chosen on the worker's command line
        supplied=_SUPPLIED,
        fixes={"queue": f"Add {queue!r} to task_queues, or turn task_create_missing_queues on.", "priority": fix},
    )


def _render(app: Celery, envelope: Envelope) -> message.Rendered:
    kill_after = envelope.timeout.total_seconds() + CLEAN_UP_TIME if envelope.timeout else None
    described = message.describe(app, envelope, queue_name(app, envelope.queue), kill_after)
    return message.render(described, app.conf.task_serializer)


class HostOnRedis(RedisQueues):
    def __init__(self, app: Celery, connection: Any) -> None:
        self._app = app
        options = connection.transport_options
        self._prefix: str = options.get("global_keyprefix", "")
        self._separator = options.get("sep", Channel.sep)
        self._steps = list(options.get("priority_steps", Channel.priority_steps))
        self._visibility = options.get("visibility_timeout", Channel.visibility_timeout)
        self.url = url_of("celery+redis", connection.hostname or "localhost", connection.port, connection.password, "")
        self.name = str(self.url)
        self.namespace = self._prefix + _namespace(app)

    @cached_property
    def client(self) -> redis.Redis:  # type: ignore[override]
        """By way of kombu, which knows the host's TLS and Sentinel settings."""
        patience = {"socket_timeout": ANSWER_TIMEOUT, "socket_connect_timeout": CONNECT_TIMEOUT}
        options = patience | {"max_connections": 2**31, "retry_on_timeout": False, "max_retries": 0}
        *first, last = _nodes(self._app, self._app.connection_for_write(), transport_options=options)
        for node in first:
            with suppress(*node.connection_errors):
                return redis.Redis(connection_pool=node.transport.create_channel(node.transport).pool)
        with self.url.translating(*last.connection_errors):
            return redis.Redis(connection_pool=last.transport.create_channel(last.transport).pool)

    def capabilities(self, queue: str) -> Capabilities:
        fix = "Set broker_transport_options={'priority_steps': list(range(10))}, on producers and workers alike."
        return _capabilities(self._app, queue, priority=set(PRIORITIES) <= set(self._steps), fix=fix)

    def ready_key(self, queue: str, priority: int) -> str:
        step = self._steps[bisect(self._steps, priority) - 1]
        return self._prefix + queue_name(self._app, queue) + (f"{self._separator}{step}" if step else "")

    def push(self, pipe: Pipeline, envelope: Envelope) -> None:
        # Without priorities, jobs queue up among the host's tasks, and not behind them all.
        honoured = self.capabilities(envelope.queue).priority
        priority = envelope.priority if honoured else self._app.conf.task_default_priority or 0
        stored = message.for_redis(_render(self._app, envelope), queue_name(self._app, envelope.queue), priority)
        pipe.lpush(self.ready_key(envelope.queue, priority), stored)

    def risks(self, queues: Sequence[str]) -> list[str]:
        return [
            *super().risks(queues),
            "Celery pops a message from Redis and records it in two steps, so a worker killed between them loses it. "
            "No setting mends this; a celery+redis:// URL does.",
            f"A killed worker's job comes back only after visibility_timeout ({self._visibility:g} s), and a job that "
            "runs for longer starts twice. Set it, in broker_transport_options, just above your longest job.",
        ]


class HostOnRabbitMQ(RabbitMQQueues):
    def __init__(self, app: Celery, connection: Any) -> None:
        self._app = app
        addresses = [
            Address(at["hostname"], at["port"], at["userid"], at["password"], at["virtual_host"], 0, at["ssl"])
            for at in (each.info() for each in _nodes(app, connection))
        ]
        address = addresses[0]
        url = url_of("celery+amqp", address.host, address.port, address.password, address.vhost)
        super().__init__(url, addresses, HostTopology(_namespace(app), lambda q: queue_name(app, q), self._declare))
        self.name = str(url)

    def capabilities(self, queue: str) -> Capabilities:
        declared = self._queue(queue)
        arguments = (declared and declared.queue_arguments) or {}
        levels = arguments.get("x-max-priority") or (declared and declared.max_priority) or 0
        fix = (
            "Set task_queue_max_priority=9, or give this classic queue x-max-priority=9. "
            "RabbitMQ cannot add that to a queue that exists: drain and delete it, or use a new name."
        )
        has_ten = levels >= max(PRIORITIES) and arguments.get("x-queue-type") != "quorum"
        return _capabilities(self._app, queue, priority=has_ten, fix=fix)

    def render(self, envelope: Envelope) -> message.Rendered:
        return _render(self._app, envelope)

    def risks(self, queues: Sequence[str]) -> list[str]:
        declared = [each for each in map(self._queue, queues) if each is not None]
        return [CONSUMER_TIMEOUT_RISK, *(risk for each in declared for risk in _queue_risks(each))]

    def _queue(self, queue: str) -> Any:
        """The host's description of it. Looking a missing one up would add it to those that the worker consumes."""
        queues, name = self._app.amqp.queues, queue_name(self._app, queue)
        if name in queues:
            return queues[name]
        return self._app.amqp.Queues([queues.new_missing(name)])[name] if queues.create_missing else None

    def _declare(self, link: Link, queue: str) -> None:
        declared = self._queue(queue)
        if declared is not None and not declared.no_declare:
            arguments = to_rabbitmq_queue_arguments(
                declared.queue_arguments or {},
                **{name: getattr(declared, name) for name in _QUEUE_OPTIONS},
            )
            link.channel.queue_declare(
                declared.name, durable=declared.durable, auto_delete=declared.auto_delete, arguments=arguments
            )


_QUEUE_OPTIONS = ("expires", "message_ttl", "max_length", "max_length_bytes", "max_priority")


def _queue_risks(queue: Any) -> list[str]:
    limits = {"x-expires", "x-message-ttl", "x-max-length", "x-max-length-bytes"} & set(queue.queue_arguments or ())
    limits |= {name for name in _QUEUE_OPTIONS[:-1] if getattr(queue, name)}
    risks = [f"The queue {queue.name} drops messages by its {name}. Remove that." for name in sorted(limits)]
    if not queue.durable or queue.auto_delete:
        risks.append(f"The queue {queue.name} goes with a restart or its last worker. Make it durable.")
    return risks
