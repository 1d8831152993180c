"""A host's Celery on Redis: its keys, what its workers hold, and its risks."""

import time
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec
import redis
from celery import Celery
from kombu.transport.redis import Channel
from redis.client import Pipeline

from unijob.adapter import (
    DEFAULT_QUEUE,
    PRIORITIES,
    Capabilities,
    Counts,
    Envelope,
    Verdict,
    Waiting,
)
from unijob_celery import message, native
from unijob_celery.host import capabilities_of, hosts_queues, namespace, nodes, our_name, queue_name, render_for
from unijob_celery.key_prefix import StorePlace
from unijob_engine.cursors import due_later
from unijob_engine.redis.client import borrow
from unijob_engine.redis.cursor import Entry
from unijob_engine.redis.queues import RedisQueues
from unijob_engine.timeouts import ANSWER_TIMEOUT, CONNECT_TIMEOUT, url_of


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
        host = connection.hostname or "localhost"
        if "://" in host:  # it is a unix socket
            host = ""
        self.url = url_of("celery+redis", host, connection.port, connection.password, "")
        self.name = str(self.url)
        self._database = str(connection.virtual_host or "").strip("/") or "0"
        self.namespace = self._prefix + namespace(app)
        default = app.conf.task_default_queue
        if self._prefix or default != "celery":  # with stock settings, no two applications can share a database
            self.store_scope = f"celery {self._prefix} {default}"
        self._store_place = StorePlace(self.namespace, self.store_scope)

    @cached_property
    def client(self) -> redis.Redis:  # type: ignore[override]
        client = self._connect()
        if self._prefix:
            # This has to be decided before the first job is sent. If it cannot be, the job matters more.
            with suppress(redis.RedisError):
                self._store_place.is_inside(client)
        return client

    def store_key_prefix(self) -> str:
        if not self._prefix:
            return ""
        with self.url.translating(redis.RedisError, OSError):
            return self._prefix if self._store_place.is_inside(self.client) else ""

    def _connect(self) -> redis.Redis:
        """Connect by way of kombu, which knows the host's TLS and Sentinel settings."""
        patience = {"socket_timeout": ANSWER_TIMEOUT, "socket_connect_timeout": CONNECT_TIMEOUT}
        options = patience | {"max_connections": 2**31, "retry_on_timeout": False, "max_retries": 0}
        *first, last = nodes(self._app, self._app.connection_for_write(), transport_options=options)
        for node in first:  # only the last one's error is raised
            with suppress(*node.connection_errors):
                return _client_of(node)
        with self.url.translating(*last.connection_errors):
            return _client_of(last)

    def full_name(self) -> str:
        """The database's number cannot go into `name`, since the store's keys are made from that."""
        return f"{self.name}{self._database}"

    def capabilities(self, queue: str) -> Capabilities:
        fix = "Set broker_transport_options={'priority_steps': list(range(10))}, on producers and workers alike."
        return capabilities_of(self._app, queue, priority=set(PRIORITIES) <= set(self._steps), fix=fix)

    def ready_key(self, queue: str, priority: int) -> str:
        """kombu has a list for each of its priority steps, and the first has the queue's bare name."""
        step = self._steps[bisect(self._steps, priority) - 1]
        key = self._prefix + queue_name(self._app, queue)
        return f"{key}{self._separator}{step}" if step else key

    def push(self, pipe: Pipeline, envelope: Envelope) -> None:
        if self.capabilities(envelope.queue).priority:
            priority = envelope.priority
        else:  # jobs then queue up among the host's tasks, and not behind them all
            priority = self._app.conf.task_default_priority or 0
        stored = message.for_redis(render_for(self._app, envelope), queue_name(self._app, envelope.queue), priority)
        pipe.lpush(self.ready_key(envelope.queue, priority), stored)

    def read(self, queue: str, key: str, entries: list[Entry]) -> list[Waiting]:
        return [
            Waiting(queue, native.content_on_redis(self._app, item), native.is_due_later(self._app, item))
            for item, _ in entries
        ]

    def queues(self) -> list[str]:
        theirs = [*hosts_queues(self._app), *self._bound_queues()]
        return [*super().queues(), *(our_name(self._app, name) for name in theirs)]

    def _bound_queues(self) -> list[str]:
        """List the queues that anyone has declared, but for those of remote control and of events."""
        names = []
        with self.talking() as client:
            for key in client.scan_iter(self._prefix + Channel.keyprefix_queue % "*", count=10_000):
                for binding in client.smembers(key):
                    _, _, name = binding.decode().rpartition(self._separator)
                    if name and not name.endswith(".pidbox") and not name.startswith("celeryev."):
                        names.append(name)
        return names

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        """Count also what workers hold: tasks with an ETA, those that they fetched ahead, and running jobs."""
        counts = super().counts(queues)
        held_for_later, running = self._held_by_workers(known={*queues, *self.queues()})
        with self.talking():
            for queue, each in counts.items():
                # A host's task with an ETA stands in the ready list until a worker takes it.
                listed_for_later = due_later(self.cursors(queue)) if each.ready else 0
                ready = max((each.ready or 0) - listed_for_later, 0)
                delayed = (each.delayed or 0) + listed_for_later + held_for_later[queue]
                counts[queue] = Counts(ready, delayed, running[queue], each.failed)
        return counts

    def _held_by_workers(self, known: set[str]) -> tuple[Counter[str], Counter[str]]:
        """Count each queue's unacknowledged messages: those that are due later, and the others."""
        for_later, running = Counter[str](), Counter[str]()
        with self.talking() as client:
            for _, entry in client.hscan_iter(self._unacked, count=1000):
                stored, _, routing_key = msgspec.json.decode(entry)
                queue = our_name(self._app, routing_key)
                if queue not in known:  # a routing key need not be a queue's name
                    queue = DEFAULT_QUEUE
                due = native.due(self._app, stored["headers"])
                if due and due.timestamp() > time.time():
                    for_later[queue] += 1
                else:
                    running[queue] += 1
        return for_later, running

    def verdict(self, queues: Sequence[str]) -> Verdict:
        """A task that is acknowledged as it starts is known only to its worker."""
        if not self._app.conf.worker_enable_remote_control:
            return Verdict(
                None, "Workers tell what they run only by remote control. Stop them, and rely on the counts."
            )
        with self.url.translating(Exception):
            by_worker = self._app.control.inspect().active() or {}
        running = sum(len(tasks) for tasks in by_worker.values())
        if running:
            return Verdict(False, f"Its workers are running {running} of the host's tasks.")
        return Verdict(True)

    def risks(self, queues: Sequence[str]) -> list[str]:
        return [
            *super().risks(queues),
            "Celery pops a message from Redis and records it in two steps, so a worker killed between them loses it. "
            "No setting mends this; a celery+redis:// URL does.",
            f"A killed worker's job comes back only after visibility_timeout ({self._visibility:g} s), and a job that "
            "runs for longer starts twice. Set it, in broker_transport_options, just above your longest job.",
        ]


def _client_of(connection: Any) -> redis.Redis:
    channel = connection.transport.create_channel(connection.transport)
    _, client = borrow("celery", redis.Redis(connection_pool=channel.pool))
    return client
