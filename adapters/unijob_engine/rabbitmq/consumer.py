"""Consuming a worker's queues over one channel, for both backends.

Their own consumers hold messages for each queue apart, where they wait behind a long job while other workers are idle.
They also pass each message and each acknowledgement between threads, which takes longer than a short job. Here the
thread that has a slot reads the socket, and another only keeps the connection alive while all are busy.
"""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import amqp

from unijob._timings import timings
from unijob.adapter import Answer, Reservation, Worker
from unijob.errors import BrokerError
from unijob_engine.consumer import Consumer, Delivery
from unijob_engine.rabbitmq.connection import ERRORS, Connection, readable
from unijob_engine.rabbitmq.engine import RabbitMQEngine
from unijob_engine.rabbitmq.frames import Received
from unijob_engine.rabbitmq.redeliveries import Redeliveries
from unijob_engine.rabbitmq.topology import FRONT, show_holding

log = logging.getLogger("unijob")

_LOOK_EVERY = 0.2


class AmqpConsumer(Consumer):
    """A delivery's token is its `Received`."""

    def __init__(self, engine: RabbitMQEngine, worker: Worker) -> None:
        super().__init__(worker)
        self._engine = engine
        self._redeliveries = Redeliveries(engine)
        self._talking = _Talking(engine.url.translating(*ERRORS), self._lose_the_connection)
        self._connection: Connection | None = None
        self._consumers: dict[str, str] = {}
        """Each queue's consumer tag."""
        self._queue_of: dict[str, str] = {}
        """The same the other way round."""
        self._shows_holding = False
        self._has_consumed = False
        self._arrived: deque[Delivery] = deque()
        """The messages that RabbitMQ has sent, and no thread has taken yet."""
        self._taking = False
        """Whether a thread waits on the socket, with a slot."""
        self._resting = False
        """Whether it consumes nothing for want of a slot. RabbitMQ would send a message for each, ready or not."""
        self._closed = threading.Event()
        self._keep_alive_thread = threading.Thread(target=self._keep_alive, name="unijob-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._redeliveries.start()
        self._keep_alive_thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        self._keep_alive_thread.join()
        with self._talking:
            if connection := self._connection:
                self._consume(connection, ())
                connection.close(patience=1)
        self._redeliveries.stop()

    def take(self, seconds: float) -> Delivery | None:
        stopping, deadline = self.worker.stopping, time.monotonic() + seconds
        self._taking = True
        has_news = False
        try:
            while not stopping.is_set() and time.monotonic() < deadline:
                descriptor = None
                with self._talking:
                    connection = self._connection or self._subscribe()
                    if self._resting:
                        self._resting = False
                        self._consume(connection, self.worker.unpaused())
                    if not self._arrived and (has_news or connection.has_buffered()):
                        connection.read_all(self._on_delivery)
                    if self._arrived:
                        return self._arrived.popleft()
                    descriptor = connection.fileno()
                if descriptor is None:
                    stopping.wait(timings.reconnect)
                else:
                    has_news = readable(descriptor, _LOOK_EVERY)
            return None
        finally:
            self._taking = False

    def execute(self, reservation: Reservation, delivery: Delivery, payload: str) -> Answer:
        return self._redeliveries.execute(reservation, delivery, payload, self._came_by_this_connection)

    def ack(self, delivery: Delivery, *, fetch: bool) -> Delivery | None:
        with self._talking:
            connection = self._connection
            if connection and self._came_by_this_connection(delivery):
                if self.worker.stopping.is_set() or (not fetch and self.worker.concurrency == 1):
                    self._rest(connection)  # first, or RabbitMQ would answer the ack with the next message
                connection.ack(delivery.token.delivery_tag)
                if fetch and self._arrived:
                    return self._arrived.popleft()
        return None

    def nack(self, delivery: Delivery) -> None:
        with self._talking:
            connection = self._connection
            if connection and self._came_by_this_connection(delivery):
                if self.worker.stopping.is_set():
                    self._rest(connection)
                self._give_back(connection, delivery)

    def _subscribe(self) -> Connection:
        """Only a thread with a slot does this: a message that waited behind a long job would time out in turn."""
        self._engine.declare(self.worker.queues)
        connection = self._connection = Connection(self._engine.address, heartbeat=self._engine.address.heartbeat)
        connection.open()
        connection.channel.auto_decode = False
        # One limit for all queues. It is slower than one for each, and RabbitMQ 4.3 denies it.
        shared = len(self.worker.queues) > 1 and connection.server_version < (4, 3)
        connection.channel.basic_qos(0, self.worker.concurrency, shared)
        self._consumers, self._queue_of, self._shows_holding = {}, {}, False
        self._consume(connection, self.worker.unpaused())
        return connection

    def _on_delivery(self, message: Received) -> None:
        self._arrived.append(Delivery(self._queue_of[message.consumer_tag], 0, message, message.body, 0))

    def _on_message(self, message: Any) -> None:
        self._on_delivery(Received.of(message))

    def _came_by_this_connection(self, delivery: Delivery) -> bool:
        """On a new connection, the delivery's tag would mean another message."""
        connection = self._connection
        return connection is not None and delivery.token.channel is connection.channel

    def _keep_alive(self) -> None:
        while not self._closed.wait(_LOOK_EVERY):
            unpaused = self.worker.unpaused()
            with self._talking:
                connection = self._connection
                if not connection:
                    continue
                connection.beat()
                if not self._taking:
                    connection.read()
                if self.worker.stopping.is_set() or (self._arrived and self.worker.lacks_a_slot):
                    self._rest(connection)
                elif not self._resting:
                    self._consume(connection, unpaused)

    def _rest(self, connection: Connection) -> None:
        """Leave all messages to other workers, until a thread comes to `take` with a slot."""
        self._resting = True
        self._consume(connection, ())

    def _consume(self, connection: Connection, queues: Sequence[str]) -> None:
        """Consume these queues and no others."""
        for queue in self._consumers.keys() - queues:
            if not self._shows_holding:
                show_holding(connection.channel, self._engine.topology)
                self._shows_holding = True
            tag = self._consumers.pop(queue)
            connection.channel.basic_cancel(tag)
            del self._queue_of[tag]
        missing = [queue for queue in queues if queue not in self._consumers]
        if self._has_consumed:
            random.shuffle(missing)  # the first gets the first slot, and must not get it after every rest
        for queue in missing:
            tag = connection.channel.basic_consume(self._engine.topology.ready(queue), callback=self._on_message)
            self._consumers[queue], self._queue_of[tag] = tag, queue
            self._has_consumed = True
        for delivery in [each for each in self._arrived if each.queue not in self._consumers]:
            self._arrived.remove(delivery)
            self._give_back(connection, delivery)

    def _give_back(self, connection: Connection, delivery: Delivery) -> None:
        """Rejected, a message would come back as redelivered, and a clean stop would count as a crash."""
        message = delivery.token
        if message.redelivered:  # that it was has to stay known
            connection.channel.basic_reject(message.delivery_tag, requeue=True)
            return
        copy = amqp.Message(delivery.item, **message.properties | {"priority": FRONT})
        if connection.publish([(self._engine.topology.ready(delivery.queue), copy)]):
            connection.channel.basic_reject(message.delivery_tag, requeue=True)  # its queue is gone
        else:
            connection.ack(message.delivery_tag)

    def _lose_the_connection(self, error: BrokerError) -> None:
        """RabbitMQ has every message back, and the next thread with a slot connects again."""
        log.warning("%s", error)
        connection, self._connection = self._connection, None
        self._arrived.clear()
        self._redeliveries.lost_touch()
        if connection:
            connection.close(patience=0.05)


class _Talking:
    """One thread's turn on the connection. An error of the broker's ends the block, and goes to `on_error`."""

    def __init__(self, translating: AbstractContextManager[None], on_error: Callable[[BrokerError], None]) -> None:
        self._lock = threading.RLock()
        self._translating = translating
        self._on_error = on_error

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        try:
            if error:
                with self._translating:
                    raise error
        except BrokerError as translated:
            self._on_error(translated)
        finally:
            self._lock.release()
        return True
