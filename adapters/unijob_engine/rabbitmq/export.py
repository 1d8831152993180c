"""Handing RabbitMQ's waiting messages over to another backend.

A queue can be read only by taking its messages, so those that stay are held, in memory, until its end. Simply given
back, they would count as redelivered: a worker takes that for a crash, and a quorum queue deletes them at its delivery
limit. So they are sent anew, in a transaction with their acknowledgement.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import amqp

from unijob.adapter import Choose, Envelope, Move, Waiting
from unijob.errors import UnreadableMessage
from unijob_engine.cursors import BATCH, BATCH_BYTES
from unijob_engine.rabbitmq.connection import Addressed, Connection
from unijob_engine.rabbitmq.frames import body_of
from unijob_engine.rabbitmq.topology import RUNG_HEADER, Topology, show_holding, sizes

_BROKERS_HEADERS = (RUNG_HEADER, "x-death", "x-first-death", "x-last-death", "x-delivery-count", "x-acquired-count")


class Place(NamedTuple):
    """Where a message waits, in unijob's terms."""

    queue: str
    delayed: bool


class Export:
    def __init__(
        self, connection: Connection, topology: Topology, content: Callable[[Any], Any], choose: Choose, move: Move
    ):
        """`content` gives a message's `Waiting.content`."""
        self._connection = connection
        self._topology = topology
        self._content = content
        self._choose = choose
        self._move = move

    def sweep(self, names: Sequence[str], place_of: Callable[[Any], Place | None], *, rungs: bool = False) -> None:
        """Go through these RabbitMQ queues. A message for which `place_of` gives None is passed over."""
        names = [name for name, size in sizes(self._connection, names).items() if size is not None]
        if not names:
            return
        if rungs:
            self._topology.forget()  # a transaction would not tell of a missing queue
        held: list[Addressed] = []
        with self._connection.side_channel() as channel:
            channel.auto_decode = False
            show_holding(channel, self._topology)
            channel.tx_select()
            try:
                self._move_chosen(channel, names, place_of, held)
            finally:  # also when the target is down
                for start in range(0, len(held), BATCH):
                    self._send_anew(channel, held[start : start + BATCH], rungs)
                give_back(channel, names[0])

    def _move_chosen(
        self, channel: Any, names: Sequence[str], place_of: Callable[[Any], Place | None], held: list[Addressed]
    ) -> None:
        """Whenever this ends, `held` has the messages that were taken and not moved."""
        going: dict[int, Envelope] = {}
        size = 0
        for name in names:
            for message in present_messages(channel, name):
                held.append((name, message))
                place = place_of(message)
                if place is None:
                    continue
                if chosen := self._choose(Waiting(place.queue, self._content(message), place.delayed)):
                    going[message.delivery_tag] = chosen
                    size += len(message.body)
                if len(going) == BATCH or size >= BATCH_BYTES:
                    self._flush(channel, going, held)
                    size = 0
        self._flush(channel, going, held)

    def _flush(self, channel: Any, going: dict[int, Envelope], held: list[Addressed]) -> None:
        self._move(list(going.values()))
        for tag in going:
            channel.basic_ack(tag)
        channel.tx_commit()
        held[:] = [(name, message) for name, message in held if message.delivery_tag not in going]
        going.clear()

    def _send_anew(self, channel: Any, messages: list[Addressed], rungs: bool) -> None:
        """The messages that it passes over are given back as they are."""
        for name, message in messages:
            if rungs:
                way = self._rest_of_the_way(message)
            elif message.delivery_info["redelivered"] and not self._topology.borrowed:
                way = None  # in our own queue, a message that a crash has brought back keeps that mark
            else:
                way = name, {}
            if way:
                first_queue, route = way
                channel.basic_publish(copy_of(message, route), routing_key=first_queue)
                channel.basic_ack(message.delivery_tag)
        channel.tx_commit()

    def _rest_of_the_way(self, message: Any) -> tuple[str, dict[str, str]] | None:
        """A route for what is left of a job's delay, or None for a message that holds no job."""
        content = self._content(message)
        if callable(content):
            return None
        try:
            envelope = Envelope.loads(content)
        except UnreadableMessage:
            return None
        due = envelope.run_at.timestamp() if envelope.run_at else 0
        return self._topology.route(self._connection, envelope.queue, due, message.properties.get("priority"))


def copy_of(message: Any, route: dict[str, str] | None = None) -> Any:
    """A copy without what the broker added, since RabbitMQ drops a message whose x-death header shows a circle."""
    headers = {key: value for key, value in (message.headers or {}).items() if not key.startswith(_BROKERS_HEADERS)}
    properties = message.properties | {"application_headers": headers | (route or {}), "user_id": None}
    return amqp.Message(body_of(message), **properties)


def present_messages(channel: Any, queue: str) -> Iterator[Any]:
    """Take as many messages as the queue has now."""
    for _ in range(channel.queue_declare(queue, passive=True).message_count):
        if (message := channel.basic_get(queue)) is None:
            return
        yield message


def give_back(channel: Any, queue: str) -> None:
    """Return every message that the channel holds."""
    channel.basic_recover(requeue=True)
    channel.queue_declare(queue, passive=True)  # answered only once the queue has them back
