"""`dramatiq+amqp://`."""

from typing import Any

from unijob.adapter import Envelope, Worker
from unijob_brokers.rabbitmq.adapter import RabbitMQAdapter
from unijob_brokers.rabbitmq.subscription import Subscription
from unijob_dramatiq.message import render
from unijob_dramatiq.worker import work


class DramatiqOnRabbitMQ(RabbitMQAdapter):
    def render(self, envelope: Envelope) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
        options = {"broker_priority": 9 - envelope.priority}
        return render(envelope, self.topology.ready(envelope.queue), options), {}, {}

    def work(self, worker: Worker) -> None:
        with Subscription(self, worker) as source:
            work(source, lambda claim: claim.item)
