"""`dramatiq+amqp://`."""

from unijob.adapter import BackendURL, Envelope, Worker
from unijob_dramatiq.message import read, render
from unijob_engine.consumer import Delivery
from unijob_engine.loop import serve
from unijob_engine.rabbitmq.consumer import AmqpConsumer
from unijob_engine.rabbitmq.engine import RabbitMQEngine, Rendered


def from_url(url: BackendURL, prefix: str | None) -> RabbitMQEngine:
    return RabbitMQEngine(url, prefix, _format, _work)


def _format(envelope: Envelope, queue: str) -> Rendered:
    body = render(envelope, queue, {"broker_priority": 9 - envelope.priority})  # RabbitMQ runs the largest first
    return body, {}, {}  # Dramatiq needs no headers and no properties


def _work(engine: RabbitMQEngine, worker: Worker) -> None:
    serve(AmqpConsumer(engine, worker), _read)


def _read(delivery: Delivery) -> str:
    return read(delivery.item).args[0]
