"""Publishing a batch of jobs, and learning which of them RabbitMQ took and which it refused."""

import time
from collections.abc import Callable, Iterator, Sequence

import amqp

from unijob.adapter import BackendURL, Envelope
from unijob.errors import BrokerError, SendRefused
from unijob_engine.rabbitmq.connection import Addressed, Connection, ConnectionPool, Nacked
from unijob_engine.rabbitmq.topology import Topology

_ELECTION = 3.0
_LARGE = 128 * 1024

Addressing = Callable[[Connection, Envelope], Addressed]
"""Declares the way to an envelope's queue, and gives its message."""


class Sending:
    """One batch on its way. A job that is refused keeps no other from being sent."""

    def __init__(self, url: BackendURL, topology: Topology, address: Addressing) -> None:
        self._url = url
        self._topology = topology
        self._address = address
        self._confirmed: set[str] = set()
        self._refused: dict[str, str] = {}
        """The reason for each id."""
        self._refused_for_good: dict[str, str] = {}

    def send(self, pool: ConnectionPool, envelopes: Sequence[Envelope], *, patient: bool) -> None:
        try:
            with pool.acquire(patient=patient) as connection:
                self._send(connection, envelopes)
        except BrokerError as error:
            error.confirmed = frozenset(self._confirmed)
            raise
        # An error has one `for_good`, so it leaves the others to the sender's next try.
        refused = self._refused_for_good or self._refused
        if refused:
            first = next(envelope for envelope in envelopes if envelope.id in refused)
            raise SendRefused(
                f"{self._url} refused a job on the queue {first.queue!r}: {refused[first.id]}",
                refused=refused,
                confirmed=self._confirmed,
                for_good=bool(self._refused_for_good),
            )

    def _send(self, connection: Connection, envelopes: Sequence[Envelope]) -> None:
        for _ in range(2):  # a queue that has been deleted is declared again, once
            unrouted: set[str] = set()
            for messages in _large_ones_apart(self._addressed(connection, envelopes)):
                unrouted |= self._publish(connection, messages)
            if not unrouted:
                return
            self._topology.forget()
            envelopes = [envelope for envelope in envelopes if envelope.id in unrouted]
        for envelope in envelopes:
            self._refused[envelope.id] = "it keeps losing the queue; is something deleting it?"

    def _addressed(self, connection: Connection, envelopes: Sequence[Envelope]) -> list[Addressed]:
        """It leaves out the jobs whose queues cannot be declared, as for want of rights."""
        messages = []
        undeclared: dict[tuple[str, bool], str] = {}
        for envelope in envelopes:
            way = envelope.queue, envelope.run_at is None
            if way not in undeclared:
                try:
                    messages.append(self._address(connection, envelope))
                    continue
                except amqp.exceptions.ChannelError as error:
                    undeclared[way] = f"{error.reply_text}."
                    connection.renew_channel()
            self._refused[envelope.id] = undeclared[way]
        return messages

    def _publish(self, connection: Connection, messages: list[Addressed]) -> set[str]:
        """Returns the ids of those whose queue is missing."""
        unrouted: set[str] = set()
        give_up = time.monotonic() + _ELECTION
        while messages:
            nacked: list[Addressed] = []
            try:
                returned = connection.publish(messages)
            except Nacked as answer:
                nacked, returned = answer.nacked, answer.returned
            except amqp.exceptions.PreconditionFailed as error:
                return unrouted | self._find_the_unacceptable(connection, messages, error.reply_text)
            except BaseException:
                self._confirmed |= _ids(connection.taken(messages))
                raise
            unrouted |= _ids(returned)
            self._confirmed |= _ids(messages) - _ids(nacked + returned)

            messages = []
            for queue, message in nacked:
                # A rung refuses messages while it has no leader, as when another sender has just declared it.
                if self._topology.is_rung(queue) and time.monotonic() < give_up:
                    messages.append((queue, message))
                else:
                    self._refused[message.properties["message_id"]] = "the queue may be full."
            if messages:
                time.sleep(0.05)
        return unrouted

    def _find_the_unacceptable(self, connection: Connection, messages: list[Addressed], reason: str) -> set[str]:
        """RabbitMQ closes the channel at a message that is too large, and does not say which it was."""
        taken = _ids(connection.taken(messages))
        self._confirmed |= taken
        connection.renew_channel()
        if len(messages) == 1:
            self._refused_for_good[messages[0][1].properties["message_id"]] = f"{reason}."
            return set()
        unrouted: set[str] = set()
        for queue, message in messages:
            if message.properties["message_id"] not in taken:
                unrouted |= self._publish(connection, [(queue, message)])
        return unrouted


def _large_ones_apart(messages: list[Addressed]) -> Iterator[list[Addressed]]:
    """In their order. A channel that is closed for one message loses the confirms of those before it."""
    small: list[Addressed] = []
    for queue, message in messages:
        if len(message.body) < _LARGE:
            small.append((queue, message))
        else:
            yield small
            yield [(queue, message)]
            small = []
    yield small


def _ids(messages: list[Addressed]) -> set[str]:
    return {message.properties["message_id"] for _, message in messages}
