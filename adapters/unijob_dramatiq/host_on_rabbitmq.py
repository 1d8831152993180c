"""A host's Dramatiq on RabbitMQ: its queues as it declares them, and their risks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.common import dq_name, xq_name
from pika.credentials import ExternalCredentials

from unijob.adapter import (
    PRIORITIES,
    Capabilities,
    CrashCounter,
    Envelope,
    Native,
    Verdict,
    dead_letters,
)
from unijob_dramatiq.compat import queue_arguments
from unijob_dramatiq.host import DEAD_LETTER_QUEUES, ENDLESS, capabilities_of
from unijob_dramatiq.native import content_of, encode
from unijob_engine.rabbitmq.address import Address
from unijob_engine.rabbitmq.connection import Connection
from unijob_engine.rabbitmq.frames import body_of
from unijob_engine.rabbitmq.queues import CONSUMER_TIMEOUT_RISK, RabbitMQQueues
from unijob_engine.rabbitmq.topology import HostTopology, sizes
from unijob_engine.timeouts import url_of


def _address(node: Any) -> Address:
    """Turn pika's parameters for one node into ours."""
    tls: dict[str, Any] | bool = False
    if node.ssl_options:
        tls = {"context": node.ssl_options.context, "server_hostname": node.ssl_options.server_hostname or node.host}
    address = partial(Address, host=node.host, port=node.port, vhost=node.virtual_host, heartbeat=0, tls=tls)
    if isinstance(node.credentials, ExternalCredentials):  # the certificate names the user
        return address(user="", password="", login_method="EXTERNAL")
    return address(user=node.credentials.username, password=node.credentials.password)


class HostOnRabbitMQ(RabbitMQQueues):
    def __init__(self, broker: RabbitmqBroker) -> None:
        self._broker = broker
        nodes = broker.parameters if isinstance(broker.parameters, list) else [broker.parameters]
        addresses = [_address(node) for node in nodes]
        first = addresses[0]
        url = url_of("dramatiq+amqp", first.host, first.port, first.password, first.vhost)
        super().__init__(url, addresses, HostTopology("unijob-attached.dramatiq", str, self._declare))
        self.name = str(url)

    def capabilities(self, queue: str) -> Capabilities:
        fix = (
            "Set RabbitmqBroker(max_priority=9). "
            "RabbitMQ cannot add that to queues that exist: drain and delete them, or use new names."
        )
        return capabilities_of(queue, priority=(self._broker.max_priority or 0) >= max(PRIORITIES), fix=fix)

    def render(self, envelope: Envelope) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
        return encode(envelope, {}), {}, {}

    def content(self, message: Any) -> str | Callable[[], Native | str]:
        return content_of(self._broker, body_of(message))

    def own_delays(self, queue: str) -> list[str]:
        return [dq_name(queue)]

    def queues(self) -> list[str]:
        return [*super().queues(), *self._broker.get_declared_queues()]

    def verdict(self, queues: Sequence[str]) -> Verdict:
        with self.pool.acquire() as connection:
            by_queue = sizes(connection, [xq_name(queue) for queue in queues])
        dead = sum(size or 0 for size in by_queue.values())  # a queue that does not exist has no size
        return dead_letters(dead, DEAD_LETTER_QUEUES) or super().verdict(queues)

    def risks(self, queues: Sequence[str]) -> list[str]:
        if CrashCounter(self).store:
            return [CONSUMER_TIMEOUT_RISK]
        return [f"{ENDLESS} Give configure(store=URL), where unijob counts them.", CONSUMER_TIMEOUT_RISK]

    def _declare(self, connection: Connection, queue: str) -> None:
        arguments = queue_arguments(self._broker, queue)
        connection.channel.queue_declare(queue, durable=True, auto_delete=False, arguments=arguments)
