"""`celery+amqp://`."""

from functools import partial
from typing import Any

from kombu import Connection, Message

from unijob.adapter import BackendURL, Envelope, Worker
from unijob_celery import message
from unijob_engine.consumer import Delivery
from unijob_engine.rabbitmq.consumer import AmqpConsumer
from unijob_engine.rabbitmq.engine import RabbitMQEngine


def from_url(url: BackendURL, prefix: str | None) -> RabbitMQEngine:
    return RabbitMQEngine(url, prefix, _format, _work)


def _format(envelope: Envelope, queue: str) -> message.Rendered:
    return message.render(message.announced(message.describe(envelope), queue))


def _work(engine: RabbitMQEngine, worker: Worker) -> None:
    from unijob_celery.managed.worker import work

    at = engine.address
    host = f"[{at.host}]" if ":" in at.host else at.host
    connect = partial(Connection, host, at.user, at.password, at.vhost, at.port, ssl=at.tls, transport="pyamqp")
    with AmqpConsumer(engine, worker) as consumer:
        work(engine.namespace, consumer, _read, connect)


def _read(channel: Any, delivery: Delivery) -> Any:
    sent = delivery.token
    kinds = {name: sent.properties.get(name) for name in ("content_type", "content_encoding")}
    described = {"properties": sent.properties, "headers": sent.headers, "delivery_info": sent.delivery_info, **kinds}
    return Message(delivery.item, delivery_tag=delivery, channel=channel, **described)
