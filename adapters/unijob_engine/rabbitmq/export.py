"""Handing RabbitMQ's waiting messages over to another backend.

A queue can be read only by taking its messages, so those that stay are held, in memory, until its end. Simply given
back, they would count as redelivered: a worker takes that for a crash, and a quorum queue deletes them at its delivery
limit. So they are sent anew, in a transaction with their acknowledgement.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import amqp

from unijob.adapter import Choose, Envelope, Move, Waiting
from unijob.errors import UnreadableMessage
from unijob_engine.cursors import BATCH, BATCH_BYTES
from unijob_engine.rabbitmq.connection import Connection, body_of
from unijob_engine.rabbitmq.topology import RUNG_HEADER, Topology, show_holding, sizes

_BROKERS_HEADERS = (RUNG_HEADER, "x-death", "x-first-death", "x-last-death", "x-delivery-count", "x-acquired-count")


class Export:
    def __init__(
        self, connection: Connection, topology: Topology, content: Callable[[Any], Any], choose: Choose, move: Move
    ):
        """`content` gives a message's `Waiting.content`."""
        self._connection, self._topology, self._content = connection, topology, content
        self._choose, self._move = choose, move

    def sweep(
        self, names: Sequence[str], place: Callable[[Any], tuple[str, bool] | None], *, rungs: bool = False
    ) -> None:
        """`place` gives a message's job queue and whether it is delayed, or None to pass it over."""
        names = [name for name, size in sizes(self._connection, names).items() if size is not None]
        if not names:
            return
        if rungs:
            self._topology.forget()  # a transaction would not tell of a missing queue
        staying: list[Any] = []
        going: dict[int, Envelope] = {}
        size = 0
        with self._connection.side_channel() as channel:
            channel.auto_decode = False
            show_holding(channel, self._topology)
            channel.tx_select()
            try:
                for name, message in ((queue, each) for queue in names for each in present_messages(channel, queue)):
                    staying.append((name, message))
                    if (at := place(message)) and (
                        chosen := self._choose(Waiting(at[0], self._content(message), at[1]))
                    ):
                        going[message.delivery_tag], size = chosen, size + len(message.body)
                    if len(going) == BATCH or size >= BATCH_BYTES:
                        self._flush(channel, going, staying)
                        size = 0
                self._flush(channel, going, staying)
            finally:  # also when the target is down
                for start in range(0, len(staying), BATCH):
                    self._send_anew(channel, staying[start : start + BATCH], rungs)
                give_back(channel, names[0])

    def _flush(self, channel: Any, going: dict[int, Envelope], held: list[tuple[str, Any]]) -> None:
        self._move(list(going.values()))
        for tag in going:
            channel.basic_ack(tag)
        channel.tx_commit()
        held[:] = [each for each in held if each[1].delivery_tag not in going]
        going.clear()

    def _send_anew(self, channel: Any, messages: list[tuple[str, Any]], rungs: bool) -> None:
        for name, message in messages:
            if rungs:
                way = self._rest_of_the_way(message)
            else:  # in our own queue, one that a crash has brought back keeps that mark
                way = (name, {}) if self._topology.borrowed or not message.delivery_info["redelivered"] else None
            if way:
                channel.basic_publish(copy_of(message, way[1]), routing_key=way[0])
                channel.basic_ack(message.delivery_tag)
        channel.tx_commit()

    def _rest_of_the_way(self, message: Any) -> tuple[str, dict[str, str]] | None:
        with suppress(UnreadableMessage):
            if not callable(content := self._content(message)):
                envelope = Envelope.loads(content)
                due = envelope.run_at.timestamp() if envelope.run_at else 0
                return self._topology.route(self._connection, envelope.queue, due, message.properties.get("priority"))
        return None


def copy_of(message: Any, route: dict[str, str] | None = None) -> Any:
    """It leaves out what the broker added: RabbitMQ drops a message whose x-death header shows a circle."""
    headers = {key: value for key, value in (message.headers or {}).items() if not key.startswith(_BROKERS_HEADERS)}
    properties = message.properties | {"application_headers": headers | (route or {}), "user_id": None}
    return amqp.Message(body_of(message), **properties)


def present_messages(channel: Any, queue: str) -> Iterator[Any]:
    """Take as many as the queue has now."""
    for _ in range(channel.queue_declare(queue, passive=True).message_count):
        if (message := channel.basic_get(queue)) is None:
            return
        yield message


def give_back(channel: Any, queue: str) -> None:
    """Return every message that the channel holds."""
    channel.basic_recover(requeue=True)
    channel.queue_declare(queue, passive=True)  # answered only once the queue has them back
