"""Handing RabbitMQ's waiting messages over to another backend.

A queue can be read only by taking its messages, so those that stay are held, in memory, until its end. Simply given
back, they would count as redelivered, which a worker takes for a crash, and a quorum queue counts against a limit. So
in unijob's own queues they are sent anew.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import amqp

from unijob.adapter import Choose, Envelope, Move, Waiting
from unijob.errors import UnreadableMessage
from unijob_brokers.rabbitmq.link import Link
from unijob_brokers.rabbitmq.topology import RUNG_HEADER, Topology, show_holding, sizes
from unijob_brokers.shelves import BATCH


class Handover:
    def __init__(self, link: Link, topology: Topology, content: Callable[[Any], Any], choose: Choose, move: Move):
        """`content` gives a message's `Waiting.content`."""
        self._link, self._topology, self._content = link, topology, content
        self._choose, self._move = choose, move

    def sweep(self, names: Sequence[str], place: Callable[[Any], tuple[str, bool] | None]) -> None:
        """`place` gives a message's job queue and whether it is delayed, or None to pass it over."""
        names = [name for name, size in sizes(self._link, names).items() if size is not None]
        if not names:
            return
        staying: list[Any] = []
        going: dict[int, Envelope] = {}
        with self._link.side_channel() as channel:
            channel.auto_decode = False
            show_holding(channel, self._topology)
            for message in (each for name in names for each in present_messages(channel, name)):
                if (at := place(message)) and (envelope := self._choose(Waiting(at[0], self._content(message), at[1]))):
                    going[message.delivery_tag] = envelope
                else:
                    staying.append(message)
                if len(going) == BATCH:
                    self._flush(channel, going)
            self._flush(channel, going)
            if names[0].startswith(f"{self._topology.namespace}:"):
                for start in range(0, len(staying), BATCH):
                    self._send_anew(channel, staying[start : start + BATCH])
            give_back(channel, names[0])

    def _flush(self, channel: Any, going: dict[int, Envelope]) -> None:
        self._move(list(going.values()))
        for tag in going:
            channel.basic_ack(tag)
        going.clear()

    def _send_anew(self, channel: Any, messages: list[Any]) -> None:
        copies = {message.delivery_tag: copy for message in messages if (copy := self._copy(message))}
        if not self._link.publish(copies.values()):
            for tag in copies:
                channel.basic_ack(tag)

    def _copy(self, message: Any) -> tuple[str, Any] | None:
        """With its way from here. One that a crash has brought back keeps that mark, by being given back."""
        content = self._content(message)
        if callable(content) or message.delivery_info["redelivered"]:
            return None
        try:
            envelope = Envelope.loads(content)
        except UnreadableMessage:
            return None
        first, route = self._topology.route(
            self._link, envelope.queue, envelope.run_at.timestamp() if envelope.run_at else 0
        )
        # RabbitMQ drops a message whose x-death header shows a circle.
        headers = {
            key: value for key, value in (message.headers or {}).items() if not key.startswith(("x-", RUNG_HEADER))
        }
        return first, amqp.Message(message.body, **message.properties | {"application_headers": headers | route})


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
