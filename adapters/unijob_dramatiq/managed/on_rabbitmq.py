"""`dramatiq+amqp://`."""

from unijob.adapter import BackendURL, Envelope, Worker
from unijob_dramatiq.message import render
from unijob_engine.rabbitmq.consumer import AmqpConsumer
from unijob_engine.rabbitmq.engine import RabbitMQEngine, Rendered


def from_url(url: BackendURL, prefix: str | None) -> RabbitMQEngine:
    return RabbitMQEngine(url, prefix, _format, _work)


def _format(envelope: Envelope, queue: str) -> Rendered:
    return render(envelope, queue, {"broker_priority": 9 - envelope.priority}), {}, {}


def _work(engine: RabbitMQEngine, worker: Worker) -> None:
    from unijob_dramatiq.managed.worker import work

    with AmqpConsumer(engine, worker) as consumer:
        work(consumer, lambda delivery: delivery.item)
