"""`celery+amqp://`."""

from typing import Any

from kombu import Connection, Message

from unijob.adapter import Envelope, Worker
from unijob_celery import message
from unijob_engine.consumer import Delivery
from unijob_engine.rabbitmq.consumer import AmqpConsumer
from unijob_engine.rabbitmq.engine import RabbitMQAdapter


class CeleryOnRabbitMQ(RabbitMQAdapter):
    def render(self, envelope: Envelope) -> message.Rendered:
        return message.render(message.describe(envelope, self.topology.ready(envelope.queue)))

    def work(self, worker: Worker) -> None:
        from unijob_celery.managed.worker import work

        with AmqpConsumer(self, worker) as consumer:
            work(self.namespace, consumer, _read, self._connect)

    def _connect(self) -> Any:
        at = self.address
        host = f"[{at.host}]" if ":" in at.host else at.host
        return Connection(host, at.user, at.password, at.vhost, at.port, ssl=at.tls, transport="pyamqp")


def _read(channel: Any, delivery: Delivery) -> Any:
    sent = delivery.token
    kinds = {name: sent.properties.get(name) for name in ("content_type", "content_encoding")}
    described = {"properties": sent.properties, "headers": sent.headers, "delivery_info": sent.delivery_info, **kinds}
    return Message(delivery.item, delivery_tag=delivery, channel=channel, **described)
