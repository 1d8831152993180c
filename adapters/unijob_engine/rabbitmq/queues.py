"""Sending to RabbitMQ and operating on it, the same for every backend, from a URL or attached."""

import time
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import amqp

from unijob.adapter import (
    Adapter,
    BackendURL,
    Choose,
    Counts,
    Envelope,
    Failure,
    Move,
    Native,
    Parked,
    Verdict,
    envelope_in,
    offset,
)
from unijob.errors import BrokerError, UnreadableMessage
from unijob_engine.rabbitmq.address import Address
from unijob_engine.rabbitmq.connection import Addressed, Connection, ConnectionPool, body_of
from unijob_engine.rabbitmq.export import Export, Place, copy_of, give_back, present_messages
from unijob_engine.rabbitmq.rights import missing_rights
from unijob_engine.rabbitmq.sending import Addressing, Sending
from unijob_engine.rabbitmq.topology import FRONT, QUEUE_HEADER, Topology, sizes
from unijob_engine.timeouts import machine

_PERSISTENT = 2
_LOCK_PATIENCE = 30.0
_UNLISTED = "That is of these queues: AMQP cannot list them. Name any other of the host's in configure(queues=[...])."

CONSUMER_TIMEOUT_RISK = (
    "A job that outlasts RabbitMQ's consumer_timeout (30 minutes unless changed) is delivered again, and can stop the "
    "worker. Raise that above your longest job, or write such jobs in steps."
)


class RabbitMQQueues(Adapter):
    def __init__(self, url: BackendURL, addresses: Sequence[Address], topology: Topology) -> None:
        self.url = url
        self.address = addresses[0]
        self.topology = topology
        self.pool = ConnectionPool(url, addresses, on_lost_touch=topology.forget)

    @abstractmethod
    def render(self, envelope: Envelope) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
        """The body, headers and properties of the backend's own message for this job."""

    def content(self, message: Any) -> str | bytes | Callable[[], Native | str]:
        """What `Waiting.content` is to hold for this message."""
        return envelope_in(body_of(message)) or body_of(message)

    def own_delays(self, queue: str) -> list[str]:
        """The queues in which the backend keeps its own delayed tasks of that queue."""
        return []

    def send(self, envelopes: Sequence[Envelope]) -> None:
        self.pool.require_no_alarm()
        self._publish(envelopes, self._addressed, patient=False)

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        self._publish(envelopes, partial(self._addressed, front=front), patient=True)

    def _publish(self, envelopes: Sequence[Envelope], address: Addressing, *, patient: bool) -> None:
        Sending(self.url, self.topology, address).send(self.pool, envelopes, patient=patient)

    def park(self, parked: Parked) -> None:
        message = amqp.Message(parked.dumps(), content_type="application/json", delivery_mode=_PERSISTENT)
        with self.pool.acquire(patient=True) as connection:
            self.topology.declare_failed(connection, parked.queue)
            returned = connection.publish([(self.topology.failed(parked.queue), message)])
        if returned:
            self.topology.forget()
            raise BrokerError(f"{self.url} has lost the failed set of {parked.queue!r}; it will be declared again.")

    def declare(self, queues: Sequence[str]) -> None:
        """Make sure that these queues exist, before a worker starts to consume them."""
        self.topology.forget()
        with self.pool.acquire() as connection:
            for queue in queues:
                self.topology.declare(connection, queue)
        self.promote_due()

    def promote_due(self) -> None:
        """Pass on the jobs that came due while their queue was gone or unbound. If it is still gone, park them."""
        with self.pool.acquire(patient=True) as connection:
            if not self.topology.declare_unrouted(connection):
                return
            with connection.side_channel() as channel:
                channel.auto_decode = False
                for message in present_messages(channel, self.topology.unrouted):
                    queue = str(message.headers[QUEUE_HEADER])
                    if connection.publish([(self.topology.ready(queue), copy_of(message))]):
                        self.park(self._stranded(message, queue))
                    else:
                        self.topology.bind(connection, queue)
                    channel.basic_ack(message.delivery_tag)

    def _stranded(self, message: Any, queue: str) -> Parked:
        content, reason = self.content(message), "its queue had been deleted when it came due"
        if not callable(content):  # a host's own task gives a function
            with suppress(UnreadableMessage):
                return Parked.of(Envelope.loads(content), Failure.of(BrokerError(reason)))
        return Parked.unreadable(body_of(message), queue, reason)

    def queues(self) -> list[str]:
        with self._alone() as connection:
            return self._queues(connection)

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        topology = self.topology
        self.promote_due()
        with self._alone() as connection:
            names = self._directory(connection)
            # All queues share the ladder, so it tells only whether anything is delayed.
            on_the_ladder = any(sizes(connection, topology.rungs(names)).values())
            held = sizes(connection, [topology.holders], "consumer_count")[topology.holders]

            def counts_of(queue: str) -> Counts:
                # Only queues that may exist are asked for, since the server logs an error for each other one.
                declared, own = topology.failed(queue) in names, self.own_delays(queue)
                waiting = [topology.ready(queue), *own] if declared or topology.borrowed else []
                failed = [topology.failed(queue)] if declared else []
                consumed = held or any(sizes(connection, waiting, "consumer_count").values())
                size = sizes(connection, waiting + failed)
                return Counts(
                    ready=size.get(topology.ready(queue)) or 0,
                    delayed=None if on_the_ladder else sum(size[name] or 0 for name in own),
                    running=None if consumed else 0,
                    failed=size.get(topology.failed(queue)) or 0,
                )

            return {queue: counts_of(queue) for queue in queues}

    def verdict(self, queues: Sequence[str]) -> Verdict:
        counts = self.counts(queues).values()
        if any(each.delayed is None for each in counts):
            return Verdict(False, "Jobs are delayed. `unijob migrate --dry-run` counts them.")
        if any(each.running is None for each in counts):
            return Verdict(None, "RabbitMQ does not show what connected workers hold. Stop them, and ask again.")
        return Verdict(True, _UNLISTED if self.topology.borrowed else None)

    def missing_rights(self, queues: Sequence[str]) -> list[str]:
        with self.pool.acquire() as connection:
            return missing_rights(connection, self.topology, queues)

    def place(self) -> Hashable:
        with self.url.translating(OSError):
            return machine(self.address.host), self.address.port, self.address.vhost, self.topology.namespace

    def sweep_waiting(self, queues: Sequence[str], choose: Choose, move: Move) -> None:
        def bound_for(message: Any) -> Place | None:
            queue = (message.headers or {}).get(QUEUE_HEADER)
            return Place(str(queue), delayed=True) if queue in queues else None

        with self._alone() as connection:
            rungs = self.topology.rungs(self._directory(connection))
        with self.pool.acquire() as connection:
            export = Export(connection, self.topology, self.content, choose, move)
            export.sweep(rungs, bound_for, rungs=True)  # first, since their jobs go on to the others
            for queue in queues:
                export.sweep([self.topology.ready(queue)], _always(Place(queue, delayed=False)))
                export.sweep(self.own_delays(queue), _always(Place(queue, delayed=True)))

    def busy(self, queues: Sequence[str]) -> bool:
        with self.pool.acquire() as connection:
            for queue in queues:
                self.topology.declare(connection, queue)
            return any(sizes(connection, map(self.topology.ready, queues)).values())

    def sweep_parked(self, visit: Callable[[Parked], bool]) -> None:
        self.promote_due()

        def read(queue: str, record: bytes) -> bool:
            return visit(Parked.loads(record, queue))

        with self._alone() as connection:
            for queue in self._queues(connection):
                _browse(connection, self.topology.failed(queue), partial(read, queue))

    def parked_page(self, after: str, most: int) -> tuple[list[Parked], str]:
        """A queue can be read only from its start."""
        skip, found = offset(after), list[Parked]()
        with self._alone() as connection:
            for queue in self._queues(connection):
                name = self.topology.failed(queue)
                size = sizes(connection, [name])[name] or 0
                if skip < size:
                    records = _read(connection, name, skip, most - len(found))
                    found += [Parked.loads(record, queue) for record in records]
                if len(found) >= most:
                    return found, str(offset(after) + most)
                skip = max(skip - size, 0)
        return found, ""

    def _addressed(self, connection: Connection, envelope: Envelope, *, front: bool = False) -> Addressed:
        # RabbitMQ runs the largest first, and takes one above a queue's maximum as that.
        priority = None
        if front:
            priority = FRONT
        elif self.capabilities(envelope.queue).priority:
            priority = 9 - envelope.priority
        due = envelope.run_at.timestamp() if envelope.run_at else 0
        return self._message(connection, envelope, due, priority, {})

    def _message(
        self, connection: Connection, envelope: Envelope, due: float, priority: int | None, more: dict[str, Any]
    ) -> Addressed:
        first, route = self.topology.route(connection, envelope.queue, due, priority)
        body, headers, properties = self.render(envelope)
        properties |= {"delivery_mode": _PERSISTENT, "message_id": envelope.id, "priority": priority}
        return first, amqp.Message(body, application_headers=headers | route | more, **properties)

    def _queues(self, connection: Connection) -> list[str]:
        return sorted(filter(None, map(self.topology.queue_of, self._directory(connection))))

    def _directory(self, connection: Connection) -> set[str]:
        """The names that the directory has recorded. Reading it also removes those that it has twice."""
        names: set[str] = set()

        def note(body: bytes) -> bool:
            name = body.decode(errors="replace")
            repeated = name in names
            names.add(name)
            return repeated

        self.topology.declare_directory(connection)
        _browse(connection, self.topology.directory, note)
        return names

    @contextmanager
    def _alone(self) -> Iterator[Connection]:
        """Keep other readers out: reading a queue hides its messages from them until they are put back."""
        give_up = time.monotonic() + _LOCK_PATIENCE
        with self.pool.acquire() as connection, connection.side_channel() as channel:
            while True:
                try:
                    channel.queue_declare(self.topology.lock, exclusive=True)
                    break
                except amqp.exceptions.ResourceLocked:
                    if time.monotonic() > give_up:
                        raise BrokerError(f"Another command is reading the failed set on {self.url}; wait.") from None
                    time.sleep(0.1)
            yield connection  # after an error the connection is closed, and the lock goes with it
            channel.queue_delete(self.topology.lock)


def _always(place: Place) -> Callable[[Any], Place]:
    return lambda message: place


def _read(connection: Connection, queue: str, skip: int, most: int) -> list[bytes]:
    """The bodies of so many messages after the first `skip`. All stay in the queue."""
    bodies: list[bytes] = []
    seen = 0

    def note(body: bytes) -> bool:
        nonlocal seen
        seen += 1
        if seen > skip:
            bodies.append(body)
        return False

    _browse(connection, queue, note, skip + most)
    return bodies


def _browse(connection: Connection, queue: str, visit: Callable[[bytes], bool], most: int | None = None) -> None:
    """Show `visit` the messages that are in a queue now, and remove those for which it returns True."""
    if not sizes(connection, [queue])[queue]:
        return
    with connection.side_channel() as channel:
        channel.auto_decode = False
        for message in islice(present_messages(channel, queue), most):
            if visit(body_of(message)):
                channel.basic_ack(message.delivery_tag)
        give_back(channel, queue)
