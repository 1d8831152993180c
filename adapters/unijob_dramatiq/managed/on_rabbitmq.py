"""`dramatiq+amqp://`."""

from typing import Any

from unijob.adapter import Envelope, Worker
from unijob_dramatiq.managed.worker import work
from unijob_dramatiq.message import render
from unijob_engine.rabbitmq.consumer import AmqpConsumer
from unijob_engine.rabbitmq.engine import RabbitMQAdapter


class DramatiqOnRabbitMQ(RabbitMQAdapter):
    def render(self, envelope: Envelope) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
        options = {"broker_priority": 9 - envelope.priority}
        return render(envelope, self.topology.ready(envelope.queue), options), {}, {}

    def work(self, worker: Worker) -> None:
        with AmqpConsumer(self, worker) as consumer:
            work(consumer, lambda delivery: delivery.item)
