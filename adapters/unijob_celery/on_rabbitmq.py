"""`celery+amqp://`."""

from typing import Any

from kombu import Connection

from unijob.adapter import BackendURL, Envelope, Worker
from unijob_brokers.rabbitmq.adapter import RabbitMQAdapter
from unijob_brokers.rabbitmq.topology import QUEUE_HEADER
from unijob_celery import message
from unijob_celery.app import App


class CeleryOnRabbitMQ(RabbitMQAdapter):
    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        super().__init__(url, prefix)
        self._app = App(self.namespace, self._connect)

    def render(self, envelope: Envelope) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
        return message.render(message.describe(self._app, envelope, self.topology.ready(envelope.queue)))

    def work(self, worker: Worker) -> None:
        from unijob_celery.worker import work

        queues = {self.topology.ready(queue): queue for queue in worker.queues}

        def queue_of(delivered: Any) -> str:
            # A delayed message has the routing key of its first rung.
            named = queues.get(delivered.delivery_info["routing_key"]) or delivered.headers.get(QUEUE_HEADER)
            return str(named) if named in worker.queues else worker.queues[0]

        work(self._app, worker, list(queues), queue_of, lambda: self.declare(worker.queues), self.address.heartbeat)

    def _connect(self, heartbeat: int) -> Any:
        at = self.address
        host = f"[{at.host}]" if ":" in at.host else at.host
        return Connection(
            host, at.user, at.password, at.vhost, at.port, ssl=at.tls, transport="pyamqp", heartbeat=heartbeat
        )
