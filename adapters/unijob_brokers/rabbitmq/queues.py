"""Sending to RabbitMQ and operating on it, the same for every backend, owned or attached."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import amqp

from unijob.adapter import Adapter, BackendURL, Counts, Envelope, Parked
from unijob.errors import BrokerError
from unijob_brokers.rabbitmq.address import Address
from unijob_brokers.rabbitmq.link import Link, Links
from unijob_brokers.rabbitmq.topology import Topology, sizes

_PERSISTENT = 2
_LOCK_PATIENCE = 30.0

CONSUMER_TIMEOUT_RISK = (
    "A job that outlasts RabbitMQ's consumer_timeout (30 minutes unless changed) is delivered again, and can stop the "
    "worker. Raise that above your longest job, or write such jobs in steps."
)


class RabbitMQQueues(Adapter):
    def __init__(self, url: BackendURL, addresses: Sequence[Address], topology: Topology) -> None:
        self.url = url
        self.address = addresses[0]
        self.topology = topology
        self.links = Links(url, addresses)

    @abstractmethod
    def render(self, envelope: Envelope) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
        """The body, headers and properties of the backend's own message for it."""

    def send(self, envelopes: Sequence[Envelope]) -> None:
        self._publish(envelopes, self._addressed)

    def _publish(self, envelopes: Sequence[Envelope], address: Callable[[Link, Envelope], tuple[str, Any]]) -> None:
        with self.links.lend() as link:
            for _ in range(2):
                messages = [address(link, envelope) for envelope in envelopes]
                returned = {message.properties["message_id"] for _, message in link.publish(messages)}
                envelopes = [envelope for envelope in envelopes if envelope.id in returned]
                if not envelopes:
                    return
                self.topology.forget()
        raise BrokerError(f"{self.url} keeps losing the queue for {envelopes[0].queue!r}; is something deleting it?")

    def park(self, parked: Parked) -> None:
        message = amqp.Message(parked.dumps(), content_type="application/json", delivery_mode=_PERSISTENT)
        with self.links.lend() as link:
            self.topology.declare(link, parked.queue)
            returned = link.publish([(self.topology.failed(parked.queue), message)])
        if returned:
            self.topology.forget()
            raise BrokerError(f"{self.url} has lost the failed set of {parked.queue!r}; it will be declared again.")

    def declare(self, queues: Sequence[str]) -> None:
        """Make sure that these queues exist, before a worker starts to consume them."""
        self.topology.forget()
        with self.links.lend() as link:
            for queue in queues:
                self.topology.declare(link, queue)

    def queues(self) -> list[str]:
        with self._alone() as link:
            return self._queues(link)

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        ready, failed = self.topology.ready, self.topology.failed
        with self._alone() as link:
            names = self._directory(link)
            present = [ready(queue) for queue in queues if failed(queue) in names or self.topology.borrowed]
            present += [failed(queue) for queue in queues if failed(queue) in names]
            size = sizes(link, present)
            # All queues share the ladder, so it tells only whether anything is delayed.
            delayed = None if any(sizes(link, filter(self.topology.is_rung, names)).values()) else 0
        return {
            queue: Counts(size.get(ready(queue)) or 0, delayed, None, size.get(failed(queue)) or 0) for queue in queues
        }

    def busy(self, queues: Sequence[str]) -> bool:
        with self.links.lend() as link:
            for queue in queues:
                self.topology.declare(link, queue)
            return any(sizes(link, map(self.topology.ready, queues)).values())

    def sweep_parked(self, visit: Callable[[Parked], bool]) -> None:
        def read(queue: str, record: bytes) -> bool:
            return visit(Parked.loads(record, queue))

        with self._alone() as link:
            for queue in self._queues(link):
                _browse(link, self.topology.failed(queue), partial(read, queue))

    def _addressed(self, link: Link, envelope: Envelope) -> tuple[str, Any]:
        # RabbitMQ runs the largest first.
        priority = 9 - envelope.priority if self.capabilities(envelope.queue).priority else None
        return self._message(link, envelope, envelope.run_at.timestamp() if envelope.run_at else 0, priority, {})

    def _message(
        self, link: Link, envelope: Envelope, due: float, priority: int | None, more: dict[str, Any]
    ) -> tuple[str, Any]:
        first, route = self.topology.route(link, envelope.queue, due)
        body, headers, properties = self.render(envelope)
        properties |= {"delivery_mode": _PERSISTENT, "message_id": envelope.id, "priority": priority}
        return first, amqp.Message(body, application_headers=headers | route | more, **properties)

    def _queues(self, link: Link) -> list[str]:
        return sorted(filter(None, map(self.topology.queue_of, self._directory(link))))

    def _directory(self, link: Link) -> set[str]:
        names: set[str] = set()

        def note(body: bytes) -> bool:
            name = body.decode(errors="replace")
            repeated = name in names
            names.add(name)
            return repeated

        self.topology.declare_directory(link)
        _browse(link, self.topology.directory, note)
        return names

    @contextmanager
    def _alone(self) -> Iterator[Link]:
        """Keep other readers out: reading a queue hides its messages from them until they are put back."""
        give_up = time.monotonic() + _LOCK_PATIENCE
        with self.links.lend() as link, link.side_channel() as channel:
            while True:
                try:
                    channel.queue_declare(self.topology.lock, exclusive=True)
                    break
                except amqp.exceptions.ResourceLocked:
                    if time.monotonic() > give_up:
                        raise BrokerError(f"Another command is reading the failed set on {self.url}; wait.") from None
                    time.sleep(0.1)
            yield link  # after an error the connection is closed, and the lock goes with it
            channel.queue_delete(self.topology.lock)


def _browse(link: Link, queue: str, visit: Callable[[bytes], bool]) -> None:
    """Show `visit` the messages that are in a queue now, and remove those for which it returns True."""
    size = sizes(link, [queue])[queue]
    if not size:
        return
    with link.side_channel() as channel:
        channel.auto_decode = False
        for _ in range(size):
            message = channel.basic_get(queue)
            if message is None:
                break
            if visit(bytes(message.body)):
                channel.basic_ack(message.delivery_tag)
        channel.basic_recover(requeue=True)
        channel.queue_declare(queue, passive=True)  # answered only once the queue has them back
