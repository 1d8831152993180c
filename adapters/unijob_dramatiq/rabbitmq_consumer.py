"""A Dramatiq consumer that reads several queues over one channel.

Dramatiq's own holds messages for each queue apart, where they wait behind a long job while other workers are idle.
It also sends an unreadable message to a queue that expires, and cannot give one back.
"""

import logging
import ssl
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pika
from dramatiq import BrokerConnectionError, Consumer, MessageProxy
from pika.exceptions import AMQPError

from unijob.adapter import NotSettled, Worker
from unijob.errors import BrokerError
from unijob_brokers.rabbitmq.adapter import RabbitMQAdapter
from unijob_brokers.rabbitmq.address import Address
from unijob_brokers.rabbitmq.redeliveries import Redeliveries
from unijob_brokers.ticket import Ticket, foreign, set_log_level
from unijob_dramatiq.message import read, ticket_of

_POLL = 0.2


class RabbitMQConsumer(Consumer):
    def __init__(self, adapter: RabbitMQAdapter, worker: Worker, redeliveries: Redeliveries) -> None:
        set_log_level(logging.CRITICAL, "pika")  # Dramatiq logs each lost connection in one line
        self._adapter = adapter
        self._worker = worker
        self._arrived: deque[tuple[str, Any, Any, bytes]] = deque()
        self._redeliveries = redeliveries
        redeliveries.wait_for_a_thread()
        with self._connected():
            adapter.declare(worker.queues)
            self._connection = pika.BlockingConnection(_parameters(adapter.address))
            self._channel = self._connection.channel()
            # One limit for all queues. RabbitMQ 4 is retiring that, so there each queue has the limit.
            self._channel.basic_qos(prefetch_count=worker.concurrency, global_qos=adapter.shares_prefetch())
            for queue in worker.queues:
                self._channel.basic_consume(adapter.topology.ready(queue), partial(self._on_message, queue))

    def __next__(self) -> MessageProxy | None:
        with self._connected():
            if self._worker.stopping.is_set():
                if self._worker.idle_since() is None:
                    self._adapter.show_stopping()
                for tag in self._channel.consumer_tags:
                    self._channel.basic_cancel(tag)
            elif len(self._channel.consumer_tags) < len(self._worker.queues) or not self._channel.is_open:
                raise BrokerError("RabbitMQ has closed the channel, or a queue was deleted.")
            if not self._arrived:
                self._connection.process_data_events(_POLL)
            return self._read(*self._arrived.popleft()) if self._arrived else None

    def ack(self, message: MessageProxy) -> None:
        ticket = ticket_of(message)
        # The receipt is bound to the connection that it came by: on a new one, its tag would mean another message.
        ticket.receipt(settled=ticket.settled)

    nack = ack

    def close(self) -> None:
        with suppress(AMQPError, OSError):
            if self._connection.is_open:
                self._connection.process_data_events(0)  # the last acknowledgements
                self._connection.close()

    def _on_message(self, queue: str, channel: Any, method: Any, properties: Any, body: bytes) -> None:
        self._arrived.append((queue, method, properties.headers or {}, body))

    def _read(self, queue: str, method: Any, headers: dict[str, Any], body: bytes) -> MessageProxy | None:
        tag = method.delivery_tag

        def ticket(payload: str) -> Ticket:
            deliver = self._redeliveries.prepare(payload, queue, headers, redelivered=method.redelivered)
            return Ticket(deliver, partial(self._answer, tag))

        try:
            return read(body, queue, ticket)
        except (ValueError, RecursionError) as error:
            self._worker.park_unreadable(body, queue, foreign(error))
            self._answer(tag, settled=True)
            return None

    def _answer(self, tag: int, *, settled: bool) -> None:
        with suppress(AMQPError):  # the connection is gone, and RabbitMQ has taken the message back
            answer = self._channel.basic_ack if settled else self._channel.basic_reject
            self._connection.add_callback_threadsafe(partial(answer, tag))

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Dramatiq starts a new consumer after this error."""
        try:
            with self._adapter.url.translating(AMQPError, OSError):
                yield
        except (BrokerError, NotSettled) as error:
            self._redeliveries.lost_touch()
            raise BrokerConnectionError(str(error)) from None


def _parameters(address: Address) -> Any:
    tls = None
    if isinstance(address.tls, dict):
        context = ssl.create_default_context(cafile=address.tls.get("ca_certs"))
        if "certfile" in address.tls:
            context.load_cert_chain(address.tls["certfile"], address.tls.get("keyfile"))
        tls = pika.SSLOptions(context, address.host)
    credentials = pika.PlainCredentials(address.user, address.password)
    return pika.ConnectionParameters(
        address.host, address.port, address.vhost, credentials, heartbeat=address.heartbeat, ssl_options=tls
    )
