"""Consuming a worker's queues over one channel, for both backends.

Their own consumers hold messages for each queue apart, where they wait behind a long job while other workers are idle.
They also pass each message and each acknowledgement between threads, which takes longer than a short job. Here the
thread that is free reads the socket, and another only keeps the connection alive while all are busy.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import amqp

from unijob._timings import timings
from unijob.adapter import Answer, Worker
from unijob.errors import BrokerError
from unijob_engine.consumer import Consumer, Delivery
from unijob_engine.rabbitmq.connection import ERRORS, Connection, body_of, readable
from unijob_engine.rabbitmq.engine import RabbitMQEngine
from unijob_engine.rabbitmq.redeliveries import Redeliveries
from unijob_engine.rabbitmq.topology import FRONT, show_holding

log = logging.getLogger("unijob")

_LOOK_EVERY = 0.2


class AmqpConsumer(Consumer):
    """Use it as a context manager. A delivery's token is its py-amqp message."""

    def __init__(self, engine: RabbitMQEngine, worker: Worker) -> None:
        super().__init__(worker)
        self._engine = engine
        self._redeliveries = Redeliveries(engine, worker)
        self._translating = engine.url.translating(*ERRORS)
        self._free = threading.Semaphore(worker.concurrency)
        self._waiting = threading.Lock()  # one thread waits on the socket for all that are free
        self._talking = threading.RLock()
        self._connection: Connection | None = None
        self._consumers: dict[str, str] = {}
        """Each queue's consumer tag."""
        self._shows_holding = False
        self._arrived: deque[Delivery] = deque()
        self._closed = threading.Event()
        self._keep_alive_thread = threading.Thread(target=self._keep_alive, name="unijob-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._redeliveries.start()
        self._keep_alive_thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        self._keep_alive_thread.join()
        with self._connected() as connection:
            if connection:
                self._consume(connection, ())
                connection.close(patience=1)
        self._redeliveries.stop()

    def execute(self, payload: str, delivery: Delivery) -> Answer:
        message = delivery.token
        return self._redeliveries.execute(
            payload,
            delivery.queue,
            message.headers or {},
            redelivered=message.delivery_info["redelivered"],
            in_touch=lambda: self._came_by_this_connection(delivery),
        )

    def ack(self, delivery: Delivery) -> None:
        self._answer(delivery, lambda channel, tag: channel.basic_ack(tag))

    def nack(self, delivery: Delivery) -> None:
        self._answer(delivery, lambda channel, tag: channel.basic_reject(tag, requeue=True))

    def _answer(self, delivery: Delivery, answer: Callable[[Any, int], None]) -> None:
        with self._connected() as connection:
            if connection and self._came_by_this_connection(
                delivery
            ):  # on a new one, its tag would mean another message
                if self.worker.stopping.is_set():
                    self._consume(connection, ())
                answer(connection.channel, delivery.token.delivery_tag)
        self._free.release()

    def _fetch(self, seconds: float) -> Delivery | None:
        stopping = self.worker.stopping
        if not self._free.acquire(timeout=_LOOK_EVERY):
            return None
        with self._waiting:
            deadline = time.monotonic() + seconds
            while not stopping.is_set() and time.monotonic() < deadline:
                with self._connected() as existing:
                    connection = existing or self._subscribe()
                    if not self._arrived:
                        connection.read()
                    if self._arrived:
                        return self._arrived.popleft()
                    descriptor = connection.fileno()
                readable(descriptor, _LOOK_EVERY) if self._connection else stopping.wait(timings.reconnect)
        self._free.release()
        if stopping.is_set():
            time.sleep(_LOOK_EVERY / 4)  # callers ask again at once
        return None

    def _subscribe(self) -> Connection:
        """Only a free thread does this: a message that waited behind a long job would time out in turn."""
        self._engine.declare(self.worker.queues)
        connection = self._connection = Connection(self._engine.address, heartbeat=self._engine.address.heartbeat)
        connection.open()
        connection.channel.auto_decode = False
        # One limit for all queues. It is slower than one for each, and RabbitMQ 4 is retiring it.
        shared = len(self.worker.queues) > 1 and connection.server_version < (4,)
        connection.channel.basic_qos(0, self.worker.concurrency, shared)
        self._consumers, self._shows_holding = {}, False
        self._consume(connection, self.worker.unpaused())
        return connection

    def _on_message(self, queue: str, message: Any) -> None:
        self._arrived.append(Delivery(queue, 0, message, body_of(message), 0))

    def _came_by_this_connection(self, delivery: Delivery) -> bool:
        return (connection := self._connection) is not None and delivery.token.channel is connection.channel

    def _keep_alive(self) -> None:
        while not self._closed.wait(_LOOK_EVERY):
            unpaused = self.worker.unpaused()
            with self._connected() as connection:
                if connection:
                    connection.beat()
                    if not self._waiting.locked():
                        connection.read()
                    self._consume(connection, () if self.worker.stopping.is_set() else unpaused)

    def _consume(self, connection: Connection, queues: Sequence[str]) -> None:
        """Consume these queues and no others."""
        for queue in self._consumers.keys() - queues:
            if not self._shows_holding:
                show_holding(connection.channel, self._engine.topology)
                self._shows_holding = True
            connection.channel.basic_cancel(self._consumers.pop(queue))
        for queue in [queue for queue in queues if queue not in self._consumers]:
            name, callback = self._engine.topology.ready(queue), partial(self._on_message, queue)
            self._consumers[queue] = connection.channel.basic_consume(name, callback=callback)
        for delivery in [each for each in self._arrived if each.queue not in queues]:
            self._arrived.remove(delivery)
            message = delivery.token
            if message.delivery_info["redelivered"]:
                connection.channel.basic_reject(message.delivery_tag, requeue=True)
                continue
            # Rejected, it would come back as redelivered, and a clean stop would count as a crash.
            copy = amqp.Message(delivery.item, **message.properties | {"priority": FRONT})
            if not connection.publish([(self._engine.topology.ready(delivery.queue), copy)]):
                connection.channel.basic_ack(message.delivery_tag)

    @contextmanager
    def _connected(self) -> Iterator[Connection | None]:
        """After an error, RabbitMQ has every message back, and the next free thread connects again."""
        with self._talking:
            try:
                with self._translating:
                    yield self._connection
            except BrokerError as error:
                log.warning("%s", error)
                connection, self._connection = self._connection, None
                self._arrived.clear()
                self._redeliveries.lost_touch()
                if connection:
                    self.losses += 1
                    connection.close(patience=0.05)
