"""kombu's Redis transport, reading from an inbox.

The stock one pops a message and records it in two commands, so a kill between them loses it. It also hands a long
job to a second worker after an hour, and loses a message that is not JSON.
"""

from typing import Any

import msgspec
from kombu.transport import redis as stock
from kombu.transport import virtual

from unijob_brokers.inbox import Claim, Inbox


class _Channel(stock.Channel):
    QoS = virtual.QoS
    do_restore = False  # the leases do that

    def __init__(self, connection: Any, **options: Any) -> None:
        # Kept here, since a job may end after its channel has closed.
        self._inbox: Inbox = connection.client.transport_options["inbox"]
        super().__init__(connection, **options)

    def basic_consume(self, queue: str, no_ack: bool, callback: Any, consumer_tag: str, **options: Any) -> None:
        self.connection.consumer = self, callback

    def basic_ack(self, delivery_tag: Claim, multiple: bool = False) -> None:
        self._inbox.release(delivery_tag, settled=True)

    def basic_reject(self, delivery_tag: Claim, requeue: bool = False) -> None:
        self._inbox.release(delivery_tag, settled=False)

    def read(self, claim: Claim) -> Any:
        delivered = self.Message(msgspec.json.decode(claim.item), channel=self)
        delivered.delivery_tag = claim
        return delivered

    def _get_pool(self, asynchronous: bool = False) -> Any:
        """A pool of its own, since kombu disconnects it, but with the settings that the URL gave ours."""
        ours = self.connection.client.transport_options["redis"].connection_pool
        self.keyprefix_fanout = stock.Channel.keyprefix_fanout.format(db=ours.connection_kwargs.get("db", 0))
        return type(ours)(ours.connection_class, ours.max_connections, **ours.connection_kwargs)


class LeasingTransport(stock.Transport):
    Channel = _Channel
    implements = stock.Transport.implements.extend(asynchronous=False)
    consumer: tuple[_Channel, Any]

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        channel, callback = self.consumer
        delivered = self.client.transport_options["inbox"].take(channel.read)
        if delivered is None:
            raise TimeoutError
        callback(delivered)
