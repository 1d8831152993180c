"""Sending to RabbitMQ and operating on it, the same for every backend, from a URL or attached."""

import logging
import time
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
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
)
from unijob.errors import BrokerError, UnreadableMessage
from unijob_engine.rabbitmq.address import Address
from unijob_engine.rabbitmq.connection import Addressed, Connection, ConnectionPool
from unijob_engine.rabbitmq.export import Export, Place, copy_of, present_messages
from unijob_engine.rabbitmq.frames import body_of
from unijob_engine.rabbitmq.rights import missing_rights
from unijob_engine.rabbitmq.sending import Addressing, Sending
from unijob_engine.rabbitmq.topology import FRONT, QUEUE_HEADER, Topology, sizes
from unijob_engine.timeouts import ANSWER_TIMEOUT, machine

log = logging.getLogger("unijob")

_PERSISTENT = 2
_ASKED_AT_ONCE = 100
# How long to wait for a lock, in seconds. The directory is read in a moment, and a large retry takes minutes.
_DIRECTORY_PATIENCE = 30.0
_FAILED_SET_PATIENCE = 1800.0
_COUNTING_PATIENCE = 2.0

_REQUEUE_PATIENCE = 0.001  # seconds for each message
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
        with self.pool.acquire() as connection:
            # All queues share the ladder, so it tells only whether anything is delayed.
            on_the_ladder = any(sizes(connection, topology.rungs(names)).values())
            held = sizes(connection, [topology.holders], "consumer_count")[topology.holders]
            # Only queues that may exist are asked for, since the server logs an error for each other one.
            declared = [queue for queue in queues if topology.failed(queue) in names]
            failed = self._count_failed(connection, declared)

            def counts_of(queue: str) -> Counts:
                own = self.own_delays(queue)
                waiting = [topology.ready(queue), *own] if queue in failed or topology.borrowed else []
                consumed = held or any(sizes(connection, waiting, "consumer_count").values())
                size = sizes(connection, waiting)
                return Counts(
                    ready=size.get(topology.ready(queue)) or 0,
                    delayed=None if on_the_ladder else sum(size[name] or 0 for name in own),
                    running=None if consumed else 0,
                    failed=failed.get(queue, 0),
                )

            return {queue: counts_of(queue) for queue in queues}

    def _count_failed(self, connection: Connection, queues: Sequence[str]) -> dict[str, int | None]:
        """The counts are unknown during a long reading, since RabbitMQ leaves out what the reader holds."""
        with _locked(connection, self._failed_set_lock, _COUNTING_PATIENCE) as is_ours:
            if not is_ours:
                return dict.fromkeys(queues)
            size = sizes(connection, map(self.topology.failed, queues))
        return {queue: size[self.topology.failed(queue)] or 0 for queue in queues}

    def verdict(self, queues: Sequence[str]) -> Verdict:
        counts = self.counts(queues).values()
        if any(each.delayed is None for each in counts):
            return Verdict(False, "Jobs are delayed. `unijob migrate --dry-run` counts them.")
        if any(each.failed is None for each in counts):
            return Verdict(None, "Its failed jobs are being read, and cannot be counted meanwhile. Ask again.")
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

        lock = self._failed_set_lock
        with self.pool.acquire() as connection, _locked(connection, lock, _FAILED_SET_PATIENCE) as is_ours:
            if not is_ours:
                raise BrokerError(f"Another command is still reading the failed set on {self.url}; try later.")
            with self._alone() as other:
                queues = self._queues(other)
            for queue in queues:
                _browse(connection, self.topology.failed(queue), partial(read, queue))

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

    @property
    def _failed_set_lock(self) -> str:
        return f"{self.topology.lock}-failed"

    @contextmanager
    def _alone(self) -> Iterator[Connection]:
        """Give a connection on which the directory may be read."""
        with self.pool.acquire() as connection, _locked(connection, self.topology.lock, _DIRECTORY_PATIENCE) as is_ours:
            if not is_ours:
                raise BrokerError(f"Another command is still reading the list of queues on {self.url}; try later.")
            yield connection


@contextmanager
def _locked(connection: Connection, lock: str, patience: float) -> Iterator[bool]:
    """Keep other readers out, since reading a queue hides its messages from them until they are put back.

    The block gets False if somebody else has held the lock for all that time.
    """
    with connection.side_channel() as channel:
        is_ours = _take(channel, lock, patience)
        yield is_ours  # after an error the connection is closed, and the lock goes with it
        if is_ours:
            channel.queue_delete(lock)


def _take(channel: Any, lock: str, patience: float) -> bool:
    began, has_warned = time.monotonic(), False
    while True:
        with suppress(amqp.exceptions.ResourceLocked):
            channel.queue_declare(lock, exclusive=True)
            return True
        waited = time.monotonic() - began
        if waited > patience:
            return False
        if waited > _COUNTING_PATIENCE and not has_warned:
            log.warning("Waiting for another command that reads, retries, discards or moves failed jobs.")
            has_warned = True
        time.sleep(0.1)


def _always(place: Place) -> Callable[[Any], Place]:
    return lambda message: place


def _browse(connection: Connection, queue: str, visit: Callable[[bytes], bool]) -> None:
    """Show `visit` the messages that are in a queue now, and remove those for which it returns True."""
    if not sizes(connection, [queue])[queue]:
        return
    with connection.side_channel() as channel:
        channel.auto_decode = False
        held = 0
        for batch in _batches(channel, queue):
            held += len(batch)
            for tag, body in batch:
                try:
                    is_removed = visit(body)
                except Exception:
                    _put_back(channel, held)
                    raise
                if is_removed:
                    channel.basic_ack(tag)
                    held -= 1
        _put_back(channel, held)


def _batches(channel: Any, queue: str) -> Iterator[list[tuple[int, bytes]]]:
    """Take as many messages as the queue has now, and give their delivery tags and bodies.

    `basic_get` would wait for each answer before it asks again, and so cost a round trip for each message.
    """
    answers = [amqp.spec.Basic.GetOk, amqp.spec.Basic.GetEmpty]
    size = channel.queue_declare(queue, passive=True).message_count
    for start in range(0, size, _ASKED_AT_ONCE):
        asked = min(size - start, _ASKED_AT_ONCE)
        for _ in range(asked):
            channel.send_method(amqp.spec.Basic.Get, "Bsb", (0, queue, False))
        batch = []
        for _ in range(asked):
            fields = channel.wait(answers, returns_tuple=True)
            if len(fields) > 1:  # an empty queue's answer has one
                tag, *_, message = fields
                batch.append((tag, body_of(message)))
        yield batch


def _put_back(channel: Any, held: int) -> None:
    """Return the messages that the channel holds, by closing it. That is answered once the queue has them.

    With `basic_recover`, RabbitMQ's work grows with the square of their number, and the queue stalls for minutes.
    """
    socket = channel.connection.sock
    socket.settimeout(ANSWER_TIMEOUT + held * _REQUEUE_PATIENCE)
    channel.close()
    socket.settimeout(ANSWER_TIMEOUT)
