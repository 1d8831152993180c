"""`celery+amqp://`."""

from collections.abc import Callable
from typing import Any

from kombu import Connection

from unijob.adapter import BackendURL, Envelope, Worker
from unijob_brokers.rabbitmq.adapter import RabbitMQAdapter
from unijob_brokers.rabbitmq.redeliveries import Redeliveries
from unijob_brokers.rabbitmq.topology import QUEUE_HEADER
from unijob_celery import message
from unijob_celery.app import App


class CeleryOnRabbitMQ(RabbitMQAdapter):
    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        super().__init__(url, prefix)
        self._app = App(self.namespace, self._connect)

    def render(self, envelope: Envelope) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
        return message.render(message.describe(envelope, self.topology.ready(envelope.queue)))

    def work(self, worker: Worker) -> None:
        from unijob_celery.worker import work

        with Redeliveries(self, worker) as redeliveries:
            source = _Source(self, worker, redeliveries)
            work(self._app, worker, list(source.queues), source, self.address.heartbeat)

    def _connect(self, heartbeat: int) -> Any:
        at = self.address
        host = f"[{at.host}]" if ":" in at.host else at.host
        return Connection(
            host, at.user, at.password, at.vhost, at.port, ssl=at.tls, transport="pyamqp", heartbeat=heartbeat
        )


class _Source:
    def __init__(self, adapter: CeleryOnRabbitMQ, worker: Worker, redeliveries: Redeliveries) -> None:
        self._adapter = adapter
        self._ours = worker.queues
        self._redeliveries = redeliveries
        self.queues = {adapter.topology.ready(queue): queue for queue in worker.queues}

    def queue_of(self, delivered: Any) -> str:
        # A delayed message has the routing key of its first rung.
        named = self.queues.get(delivered.delivery_info["routing_key"]) or delivered.headers.get(QUEUE_HEADER)
        return str(named) if named in self._ours else self._ours[0]

    def prepare(self, delivered: Any, payload: str) -> Callable[[], None]:
        again = delivered.delivery_info["redelivered"]
        return self._redeliveries.prepare(payload, self.queue_of(delivered), delivered.headers, redelivered=again)

    def connecting(self) -> None:
        self._redeliveries.wait_for_a_thread()

    def connected(self) -> None:
        self._adapter.declare(self._ours)

    def disconnected(self) -> None:
        self._redeliveries.lost_touch()

    def stopping(self) -> None:
        self._adapter.show_stopping()
