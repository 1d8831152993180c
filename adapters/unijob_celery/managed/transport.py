"""A kombu transport that reads from the engine.

On Redis, the stock one pops a message and records it in two commands, so a kill between them loses it. It also hands a
long job to a second worker after an hour, and loses a message that is not JSON.
"""

from collections.abc import Callable
from typing import Any

from kombu import Connection
from kombu.transport import virtual

from unijob_engine.consumer import Consumer, Delivery

Read = Callable[[Any, Delivery], Any]
"""Gives the kombu message, on that channel."""


def connection_to(consumer: Consumer, read: Read) -> Any:
    class Channel(virtual.Channel):
        do_restore = False  # the consumer does that

        def basic_consume(self, queue: str, no_ack: bool, callback: Any, consumer_tag: str, **options: Any) -> None:
            self.connection.consumer = self, callback

        def message_to_python(self, raw_message: Any) -> Any:
            return raw_message

        def basic_ack(self, delivery_tag: Delivery, multiple: bool = False) -> None:
            consumer.ack(delivery_tag)

        def basic_reject(self, delivery_tag: Delivery, requeue: bool = False) -> None:
            consumer.nack(delivery_tag)

    class Transport(virtual.Transport):
        driver_type = driver_name = "unijob"
        connection_errors = (ConnectionError,)
        consumer: tuple[Any, Any]

        def drain_events(self, connection: Any, timeout: float | None = None) -> None:
            if consumer.losses != losses:  # so that Celery connects anew for its events
                raise ConnectionError("The broker was lost.")
            channel, callback = self.consumer
            if (delivered := consumer.take(lambda delivery: read(channel, delivery), 0.2)) is None:
                raise TimeoutError
            callback(delivered)

    losses, Transport.Channel = consumer.losses, Channel
    return Connection(transport=Transport)
