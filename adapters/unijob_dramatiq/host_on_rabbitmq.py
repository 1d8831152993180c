"""A host's Dramatiq on RabbitMQ: its queues as it declares them, and their risks."""

from collections.abc import Callable, Sequence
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
from unijob_dramatiq.host import DEAD, ENDLESS, capabilities_of
from unijob_dramatiq.native import content_of, encode
from unijob_engine.rabbitmq.address import Address
from unijob_engine.rabbitmq.connection import Connection, body_of
from unijob_engine.rabbitmq.queues import CONSUMER_TIMEOUT_RISK, RabbitMQQueues
from unijob_engine.rabbitmq.topology import HostTopology, sizes
from unijob_engine.timeouts import url_of


def _address(at: Any) -> Address:
    secure = at.ssl_options
    tls = {"context": secure.context, "server_hostname": secure.server_hostname or at.host} if secure else False
    if isinstance(at.credentials, ExternalCredentials):  # the certificate names the user
        return Address(at.host, at.port, "", "", at.virtual_host, 0, tls, login_method="EXTERNAL")
    return Address(at.host, at.port, at.credentials.username, at.credentials.password, at.virtual_host, 0, tls)


class HostOnRabbitMQ(RabbitMQQueues):
    def __init__(self, broker: RabbitmqBroker) -> None:
        self._broker = broker
        nodes = broker.parameters if isinstance(broker.parameters, list) else [broker.parameters]
        addresses = [_address(node) for node in nodes]
        url = url_of("dramatiq+amqp", addresses[0].host, addresses[0].port, addresses[0].password, addresses[0].vhost)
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
            dead = sum(filter(None, sizes(connection, map(xq_name, queues)).values()))
        return dead_letters(dead, DEAD) or super().verdict(queues)

    def risks(self, queues: Sequence[str]) -> list[str]:
        if CrashCounter(self).store:
            return [CONSUMER_TIMEOUT_RISK]
        return [f"{ENDLESS} Give configure(store=URL), where unijob counts them.", CONSUMER_TIMEOUT_RISK]

    def _declare(self, connection: Connection, queue: str) -> None:
        arguments = queue_arguments(self._broker, queue)
        connection.channel.queue_declare(queue, durable=True, auto_delete=False, arguments=arguments)
