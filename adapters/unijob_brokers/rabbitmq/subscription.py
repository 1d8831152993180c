"""Consuming a worker's queues over one channel, for both backends.

Their own consumers hold messages for each queue apart, where they wait behind a long job while other workers are idle.
They also pass each message and each acknowledgement between threads, which takes longer than a short job. Here the
thread that is free reads the socket, and another only keeps the connection alive while all are busy.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import amqp

from unijob._timings import timings
from unijob.adapter import Worker
from unijob.errors import BrokerError
from unijob_brokers.rabbitmq.adapter import RabbitMQAdapter
from unijob_brokers.rabbitmq.link import ERRORS, Link, body_of, readable
from unijob_brokers.rabbitmq.redeliveries import Redeliveries
from unijob_brokers.rabbitmq.topology import FRONT, show_holding
from unijob_brokers.source import Claim, Source

log = logging.getLogger("unijob")

_LOOK_EVERY = 0.2


class Subscription(Source):
    """Use it as a context manager. A claim's token is its py-amqp message."""

    def __init__(self, adapter: RabbitMQAdapter, worker: Worker) -> None:
        super().__init__(worker)
        self._adapter = adapter
        self._redeliveries = Redeliveries(adapter, worker)
        self._translating = adapter.url.translating(*ERRORS)
        self._free = threading.Semaphore(worker.concurrency)
        self._waiting = threading.Lock()  # one thread waits on the socket for all that are free
        self._talking = threading.RLock()
        self._link: Link | None = None
        self._consumers: list[str] = []
        self._arrived: deque[Claim] = deque()
        self._closed = threading.Event()
        self._keeper = threading.Thread(target=self._keep_alive, name="unijob-subscription", daemon=True)

    def __enter__(self) -> Self:
        self._redeliveries.start()
        self._keeper.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        self._keeper.join()
        with self._connected() as link:
            if link:
                self._stop_consuming(link)
                link.close(patience=1)
        self._redeliveries.stop()

    def deliver(self, payload: str, claim: Claim) -> None:
        message = claim.token
        self._redeliveries.deliver(
            payload,
            claim.queue,
            message.headers or {},
            redelivered=message.delivery_info["redelivered"],
            in_touch=lambda: self._came_by_this_link(claim),
        )

    def release(self, claim: Claim, *, settled: bool) -> None:
        with self._connected() as link:
            if link and self._came_by_this_link(claim):  # on a new one, its tag would mean another message
                if self.worker.stopping.is_set():
                    self._stop_consuming(link)
                tag = claim.token.delivery_tag
                link.channel.basic_ack(tag) if settled else link.channel.basic_reject(tag, requeue=True)
        self._free.release()

    def _claim(self, deadline: float) -> Claim | None:
        stopping = self.worker.stopping
        if not self._free.acquire(timeout=_LOOK_EVERY):
            return None
        with self._waiting:
            while not stopping.is_set() and time.monotonic() < deadline:
                with self._connected() as existing:
                    link = existing or self._subscribe()
                    if not self._arrived:
                        link.read()
                    if self._arrived:
                        return self._arrived.popleft()
                    descriptor = link.fileno()
                readable(descriptor, _LOOK_EVERY) if self._link else stopping.wait(timings.reconnect)
        self._free.release()
        if stopping.is_set():
            time.sleep(_LOOK_EVERY / 4)  # callers ask again at once
        return None

    def _subscribe(self) -> Link:
        """Only a free thread does this: a message that waited behind a long job would time out in turn."""
        self._adapter.declare(self.worker.queues)
        link = self._link = Link(self._adapter.address, heartbeat=self._adapter.address.heartbeat)
        link.open()
        link.channel.auto_decode = False
        # One limit for all queues. It is slower than one for each, and RabbitMQ 4 is retiring it.
        shared = len(self.worker.queues) > 1 and link.server_version < (4,)
        link.channel.basic_qos(0, self.worker.concurrency, shared)
        self._consumers = [
            link.channel.basic_consume(self._adapter.topology.ready(queue), callback=partial(self._on_message, queue))
            for queue in self.worker.queues
        ]
        return link

    def _on_message(self, queue: str, message: Any) -> None:
        self._arrived.append(Claim(queue, 0, message, body_of(message), 0))

    def _came_by_this_link(self, claim: Claim) -> bool:
        return (link := self._link) is not None and claim.token.channel is link.channel

    def _keep_alive(self) -> None:
        while not self._closed.wait(_LOOK_EVERY):
            with self._connected() as link:
                if link:
                    link.beat()
                    if not self._waiting.locked():
                        link.read()
                    if self.worker.stopping.is_set():
                        self._stop_consuming(link)

    def _stop_consuming(self, link: Link) -> None:
        if self._consumers:
            show_holding(link.channel, self._adapter.topology)
        while self._consumers:
            link.channel.basic_cancel(self._consumers.pop())
        while self._arrived:
            claim = self._arrived.popleft()
            message = claim.token
            if message.delivery_info["redelivered"]:
                link.channel.basic_reject(message.delivery_tag, requeue=True)
                continue
            # Rejected, it would come back as redelivered, and a clean stop would count as a crash.
            copy = amqp.Message(claim.item, **message.properties | {"priority": FRONT})
            if not link.publish([(self._adapter.topology.ready(claim.queue), copy)]):
                link.channel.basic_ack(message.delivery_tag)

    @contextmanager
    def _connected(self) -> Iterator[Link | None]:
        """After an error, RabbitMQ has every message back, and the next free thread connects again."""
        with self._talking:
            try:
                with self._translating:
                    yield self._link
            except BrokerError as error:
                log.warning("%s", error)
                link, self._link = self._link, None
                self._arrived.clear()
                self._redeliveries.lost_touch()
                if link:
                    self.losses += 1
                    link.close(patience=0.05)
