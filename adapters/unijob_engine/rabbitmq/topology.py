"""The queues and exchanges of one namespace.

A delayed message climbs down a ladder of queues whose times to live are powers of two. It stops at each rung that its
headers name, and the last exchange hands it to its ready queue. So it waits in the broker and not in a worker, and
never behind a message that is due later. The rungs are quorum queues, because only those dead-letter at least once.

A time to live runs out only at the head of a queue, and from RabbitMQ 4.0 a quorum queue puts urgent messages first.
So each priority has rungs of its own, and all messages on a rung are alike. The ladders share their exchanges, where a
header's value chooses among them. Up to 0.3.0 there was one ladder, whose rungs have no suffix; it still drains.

A rung holds on to a message that no queue takes, and 32 of those block it for all. So the last exchange has an
alternate one, which leads to the unrouted queue. It stands behind the `due` exchange, whose arguments cannot change.

AMQP cannot list queues, so the names of the rungs and the failed queues are also recorded, as messages in the
namespace's directory queue.
"""

import math
import re
import time
from collections.abc import Callable, Iterable
from typing import Any

import amqp

from unijob_engine.rabbitmq.connection import Connection

QUEUE_HEADER = "unijob-queue"
RUNG_HEADER = "unijob-wait-"
_ROUTED_HEADER = "unijob-routed"
FRONT = 10
"""The priority of a job that has had its turn. It is above the ten that jobs can have."""

_LONGEST_TIMEOUT_MS = 2**31 - 1  # 24 days
_TICK_MS = 250
_DUE = -1  # in place of a rung's number, for the exchange below the lowest
_RUNGS = 25  # 97 days in all. A longer delay arrives early, and the worker sends it up the ladder again.
_CLASSIC = {"x-queue-type": "classic"}  # named, since a virtual host may default to a type without ten priorities


def ready_arguments(server: tuple[int, ...]) -> dict[str, Any]:
    arguments: dict[str, Any] = {**_CLASSIC, "x-max-priority": FRONT}
    if (3, 12) <= server < (4, 3):  # earlier ones cannot lift it, and later ones have none for classic queues
        arguments["x-consumer-timeout"] = _LONGEST_TIMEOUT_MS
    return arguments


def _ladder_of(priority: int | None) -> str:
    return "plain" if priority is None else f"p{priority}"


def _rungs_until(due: float) -> list[int]:
    """The rungs whose times add up to the wait, from the bottom."""
    wait = due - time.time()
    if wait <= 0:
        return []
    ticks = min(math.ceil(wait * 1000 / _TICK_MS), 2**_RUNGS - 1)
    return [rung for rung in range(ticks.bit_length()) if ticks >> rung & 1]


class Topology:
    borrowed = False
    """Whether the ready queues are a host's."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.directory = f"{namespace}:directory"
        self.lock = f"{namespace}:lock"
        self.unrouted = f"{namespace}:unrouted"
        self._arrivals = f"{namespace}:arrivals"
        self.holders = f"{namespace}:holders"
        """An empty queue, consumed by whoever holds messages and consumes no other."""
        self._declared: set[str] = set()
        self._rung_pattern = re.compile(rf"{re.escape(namespace)}:wait-(\d+)ms(-p\d+|-plain)?")

    def ready(self, queue: str) -> str:
        return f"{self.namespace}:{queue}:ready"

    def failed(self, queue: str) -> str:
        return f"{self.namespace}:{queue}:failed"

    def marker(self, kind: str, run: str) -> str:
        return f"{self.namespace}:{kind}-{run}"

    def queue_of(self, name: str) -> str | None:
        """The job queue that a failed queue's name stands for."""
        start, end = f"{self.namespace}:", ":failed"
        if name.startswith(start) and name.removeprefix(start).endswith(end):
            return name.removeprefix(start).removesuffix(end)
        return None

    def shared_names(self) -> list[str]:
        """One name of each kind of queue and exchange that belongs to no job queue."""
        ladder = [self._rung(0, _ladder_of(FRONT)), self._exchange(0), self._exchange(_DUE), self._arrivals]
        return [self.directory, self.lock, self.unrouted, self.holders, self.marker("running", "0"), *ladder]

    def rungs(self, recorded: set[str]) -> list[str]:
        """The rungs among these names, from the top down, as a message goes."""
        waits = {name: int(match[1]) for name in recorded if (match := self._rung_pattern.fullmatch(name))}
        return sorted(waits, key=lambda name: (-waits[name], name))

    def is_rung(self, name: str) -> bool:
        return bool(self._rung_pattern.fullmatch(name))

    def route(self, connection: Connection, queue: str, due: float, priority: int | None) -> tuple[str, dict[str, str]]:
        """Declare a way that reaches `queue` no sooner than `due`. Returns its first queue, and the headers."""
        self.declare(connection, queue)
        headers = {QUEUE_HEADER: queue, _ROUTED_HEADER: "1"}
        ladder = _ladder_of(priority)
        # Declaring a rung takes a moment, after which the rest of the wait may need other rungs.
        while rungs := _rungs_until(due):
            missing = [rung for rung in rungs if self._rung(rung, ladder) not in self._declared]
            if not missing:
                return self._rung(rungs[-1], ladder), headers | {f"{RUNG_HEADER}{rung}": ladder for rung in rungs}
            self._declare_rung(connection, missing[-1], ladder)
        return self.ready(queue), headers

    def declare(self, connection: Connection, queue: str) -> None:
        """Declare a job queue's failed queue and its ready queue, and bind that to the ladder."""
        ready = self.ready(queue)
        if ready not in self._declared:
            self.declare_failed(connection, queue)
            self.declare_ready(connection, queue)
            self.bind(connection, queue)
            self._declared.add(ready)

    def declare_failed(self, connection: Connection, queue: str) -> None:
        failed = self.failed(queue)
        if failed not in self._declared:
            self._declare_queue(connection, failed, _CLASSIC)
            self._declared.add(failed)

    def bind(self, connection: Connection, queue: str) -> None:
        """Let delayed messages reach the ready queue."""
        channel, due = connection.channel, self._exchange(_DUE)
        if self._arrivals not in self._declared:
            self._declare_exchange(connection, _DUE)
            self.declare_unrouted(connection)
            channel.exchange_declare(self.unrouted, "fanout", durable=True, auto_delete=False)
            channel.queue_bind(self.unrouted, self.unrouted)
            otherwise = {"alternate-exchange": self.unrouted}
            channel.exchange_declare(self._arrivals, "headers", durable=True, auto_delete=False, arguments=otherwise)
            channel.exchange_bind(self._arrivals, due, arguments={_ROUTED_HEADER: "1"})
            self._declared.add(self._arrivals)
        for exchange in (due, self._arrivals):  # the first is for what 0.2.0 sent; a message comes only once
            channel.queue_bind(self.ready(queue), exchange, arguments={QUEUE_HEADER: queue})

    def declare_unrouted(self, connection: Connection) -> int:
        """Declare the unrouted queue, and return how many messages it holds."""
        declared = connection.channel.queue_declare(self.unrouted, durable=True, auto_delete=False, arguments=_CLASSIC)
        return int(declared.message_count)

    def declare_ready(self, connection: Connection, queue: str) -> None:
        # One that exists is left alone: it may be from before an upgrade of the server, with other arguments.
        if not _exists(connection, self.ready(queue)):
            arguments = ready_arguments(connection.server_version)
            connection.channel.queue_declare(self.ready(queue), durable=True, auto_delete=False, arguments=arguments)

    def delete(self, connection: Connection, recorded: set[str]) -> None:
        ready = [self.ready(queue) for queue in map(self.queue_of, recorded) if queue]
        ours = [name for name in recorded if name.startswith(f"{self.namespace}:")]
        for name in [*ours, *ready, self.unrouted, self.directory]:
            connection.channel.queue_delete(name)
        for name in [*map(self._exchange, range(_DUE, _RUNGS)), self._arrivals, self.unrouted]:
            connection.channel.exchange_delete(name)
        self.forget()

    def declare_directory(self, connection: Connection) -> None:
        connection.channel.queue_declare(self.directory, durable=True, auto_delete=False, arguments=_CLASSIC)

    def forget(self) -> None:
        """Declare everything anew at its next use, since something was found missing."""
        self._declared = set()

    def _rung(self, rung: int, ladder: str) -> str:
        return f"{self.namespace}:wait-{_TICK_MS << rung}ms-{ladder}"

    def _exchange(self, rung: int) -> str:
        if rung == _DUE:
            return f"{self.namespace}:due"
        return f"{self.namespace}:wait-{_TICK_MS << rung}ms-or-less"

    def _declare_rung(self, connection: Connection, rung: int, ladder: str) -> None:
        name = self._rung(rung, ladder)
        self._declare_exchange(connection, rung)
        arguments = {
            "x-queue-type": "quorum",
            "x-message-ttl": _TICK_MS << rung,
            "x-dead-letter-exchange": self._exchange(rung - 1),
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",  # at-least-once needs it
        }
        self._declare_queue(connection, name, arguments)
        connection.channel.queue_bind(name, self._exchange(rung), arguments={f"{RUNG_HEADER}{rung}": ladder})
        self._declared.add(name)

    def _declare_exchange(self, connection: Connection, rung: int) -> None:
        """A rung's exchange passes on, to the one below, what doesn't stop at that rung."""
        name = self._exchange(rung)
        if name not in self._declared:
            arguments = {}
            if rung != _DUE:
                self._declare_exchange(connection, rung - 1)
                arguments["alternate-exchange"] = self._exchange(rung - 1)
            connection.channel.exchange_declare(name, "headers", durable=True, auto_delete=False, arguments=arguments)
            self._declared.add(name)

    def _declare_queue(self, connection: Connection, name: str, arguments: dict[str, Any]) -> None:
        if not _exists(connection, name):
            # Recorded first: a name without a queue does no harm, but a queue without a name would be hidden.
            self.declare_directory(connection)
            connection.publish([(self.directory, amqp.Message(name.encode(), delivery_mode=2))])
        connection.channel.queue_declare(name, durable=True, auto_delete=False, arguments=arguments)


class HostTopology(Topology):
    """unijob's ladder and failed queues, around ready queues that the host names and describes."""

    borrowed = True

    def __init__(
        self, namespace: str, name_of: Callable[[str], str], declare: Callable[[Connection, str], None]
    ) -> None:
        super().__init__(namespace)
        self._name_of = name_of
        self._declare = declare

    def ready(self, queue: str) -> str:
        return self._name_of(queue)

    def declare_ready(self, connection: Connection, queue: str) -> None:
        self._declare(connection, queue)


def sizes(connection: Connection, names: Iterable[str], what: str = "message_count") -> dict[str, int | None]:
    """How many messages wait in each queue, or its "consumer_count"; None for one that doesn't exist."""
    found: dict[str, int | None] = {}
    with connection.side_channel() as channel:
        for name in names:
            try:
                found[name] = getattr(channel.queue_declare(name, passive=True), what)
            except amqp.exceptions.NotFound:
                found[name] = None
    return found


def _exists(connection: Connection, name: str) -> bool:
    return sizes(connection, [name])[name] is not None


def show_holding(channel: Any, topology: Topology) -> None:
    """AMQP shows no unacknowledged messages, so their holder shows itself, for as long as the channel is open."""
    channel.queue_declare(topology.holders, durable=True, auto_delete=True, arguments=_CLASSIC)
    channel.basic_consume(topology.holders, no_ack=True)
