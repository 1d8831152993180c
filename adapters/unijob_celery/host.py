"""A host's Celery settings, read as capabilities, key names and risks.

Messages go straight to the named queue, so `task_routes` does not apply. Delayed ones are held by unijob: Celery's
wait in a worker, where a visibility timeout duplicates them and a consumer timeout stops the worker.
"""

import time
from bisect import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec
import redis
from celery import Celery
from kombu.transport.base import to_rabbitmq_queue_arguments
from kombu.transport.native_delayed_delivery import MAX_NUMBER_OF_BITS_TO_USE, level_name
from kombu.transport.redis import Channel
from redis.client import Pipeline

from unijob.adapter import (
    CLEAN_UP_TIME,
    DEFAULT_QUEUE,
    PRIORITIES,
    Capabilities,
    Counts,
    Envelope,
    TimeoutLevel,
    Verdict,
    Waiting,
)
from unijob.errors import BrokerError
from unijob_brokers.rabbitmq.address import Address
from unijob_brokers.rabbitmq.link import Link
from unijob_brokers.rabbitmq.queues import CONSUMER_TIMEOUT_RISK, RabbitMQQueues
from unijob_brokers.rabbitmq.topology import HostTopology, show_holding, sizes
from unijob_brokers.reach import ANSWER_TIMEOUT, CONNECT_TIMEOUT, url_of
from unijob_brokers.redis.queues import RedisQueues
from unijob_brokers.redis.shelf import Entry
from unijob_celery import message, native

_SUPPLIED = frozenset({"delay", "timeout", "retry"})


# For a host's queue that is named "default", and is not its default queue.
_OTHER_DEFAULT = "celery:default"


def queue_name(app: Celery, queue: str) -> str:
    return str({DEFAULT_QUEUE: app.conf.task_default_queue, _OTHER_DEFAULT: DEFAULT_QUEUE}.get(queue, queue))


def hosts_queues(app: Celery) -> list[str]:
    """Celery's names for those that its settings and its loaded tasks name."""
    routes = app.conf.task_routes
    targets = routes.values() if isinstance(routes, Mapping) else ()  # a router function cannot be asked for all
    named = [each.get("queue") if isinstance(each, Mapping) else each for each in targets]
    named += [getattr(task, "queue", None) for task in app.tasks.values()]
    return [*app.amqp.queues, *(each for each in named if isinstance(each, str))]


def _our_name(app: Celery, name: str) -> str:
    return {DEFAULT_QUEUE: _OTHER_DEFAULT, app.conf.task_default_queue: DEFAULT_QUEUE}.get(name, name)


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
    described = message.describe(envelope, queue_name(app, envelope.queue), kill_after)
    return message.render(described, app.conf.task_serializer)


class HostOnRedis(RedisQueues):
    front = "R"

    def __init__(self, app: Celery, connection: Any) -> None:
        self._app = app
        options = connection.transport_options
        self._prefix: str = options.get("global_keyprefix", "")
        self._separator = options.get("sep", Channel.sep)
        self._steps = list(options.get("priority_steps", Channel.priority_steps))
        self._unacked = self._prefix + options.get("unacked_key", Channel.unacked_key)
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

    def read(self, queue: str, key: str, entries: list[Entry]) -> list[Waiting]:
        return [Waiting(queue, native.content_on_redis(self._app, item)) for item, _ in entries]

    def queues(self) -> list[str]:
        with self.talking() as client:
            bindings = client.scan_iter(self._prefix + Channel.keyprefix_queue % "*", count=10_000)
            bound = [each.decode().rpartition(self._separator)[2] for key in bindings for each in client.smembers(key)]
        theirs = [name for name in bound if name and not name.endswith(".pidbox") and not name.startswith("celeryev.")]
        return [*super().queues(), *(_our_name(self._app, name) for name in (*hosts_queues(self._app), *theirs))]

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        """With what workers hold: tasks with an ETA, those that they fetched ahead, and running jobs."""
        counts, known, held = super().counts(queues), {*queues, *self.queues()}, Counter[tuple[str, bool]]()
        with self.talking() as client:
            for _, entry in client.hscan_iter(self._unacked, count=1000):
                stored, _, key = msgspec.json.decode(entry)
                queue, due = _our_name(self._app, key), native.due(self._app, stored["headers"])
                held[queue if queue in known else DEFAULT_QUEUE, bool(due and due.timestamp() > time.time())] += 1
        return {
            queue: replace(each, delayed=(each.delayed or 0) + held[queue, True], running=held[queue, False])
            for queue, each in counts.items()
        }

    def verdict(self, queues: Sequence[str]) -> Verdict:
        """A task that is acknowledged as it starts is known only to its worker."""
        if not self._app.conf.worker_enable_remote_control:
            return Verdict(
                False, "Workers tell what they run only by remote control. Stop them, and rely on the counts."
            )
        with self.url.translating(Exception):
            running = sum(map(len, (self._app.control.inspect().active() or {}).values()))
        return Verdict(False, f"Its workers are running {running} of the host's tasks.") if running else Verdict(True)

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
        self._for_good = ExitStack()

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

    def show_stopping(self) -> None:
        """A stopping worker cancels its consumers before its jobs end, and `status` would no longer see it."""
        with suppress(BrokerError):
            show_holding(self._for_good.enter_context(self.links.lend()).channel, self.topology)

    def content(self, message: Any) -> native.Content:
        kind, encoding = (message.properties.get(name) for name in ("content_type", "content_encoding"))
        return native.content_of(self._app, bytes(message.body), message.headers or {}, kind, encoding)

    def queues(self) -> list[str]:
        return [*super().queues(), *(_our_name(self._app, name) for name in hosts_queues(self._app))]

    def verdict(self, queues: Sequence[str]) -> Verdict:
        with self.links.lend() as link:
            if any(sizes(link, map(level_name, range(MAX_NUMBER_OF_BITS_TO_USE))).values()):
                return Verdict(False, "Tasks wait in Celery's own celery_delayed queues. Let them come due.")
        return super().verdict(queues)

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
