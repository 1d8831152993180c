"""`celery+amqp://`."""

from typing import Any

from kombu import Connection, Message

from unijob.adapter import Envelope, Worker
from unijob_brokers.rabbitmq.adapter import RabbitMQAdapter
from unijob_brokers.rabbitmq.subscription import Subscription
from unijob_brokers.source import Claim
from unijob_celery import message


class CeleryOnRabbitMQ(RabbitMQAdapter):
    def render(self, envelope: Envelope) -> message.Rendered:
        return message.render(message.describe(envelope, self.topology.ready(envelope.queue)))

    def work(self, worker: Worker) -> None:
        from unijob_celery.worker import work

        with Subscription(self, worker) as source:
            work(self.namespace, source, _read, self._connect)

    def _connect(self) -> Any:
        at = self.address
        host = f"[{at.host}]" if ":" in at.host else at.host
        return Connection(host, at.user, at.password, at.vhost, at.port, ssl=at.tls, transport="pyamqp")


def _read(channel: Any, claim: Claim) -> Any:
    sent = claim.token
    kinds = {name: sent.properties.get(name) for name in ("content_type", "content_encoding")}
    described = {"properties": sent.properties, "headers": sent.headers, "delivery_info": sent.delivery_info, **kinds}
    return Message(claim.item, delivery_tag=claim, channel=channel, **described)
