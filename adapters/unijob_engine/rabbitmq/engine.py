"""The engine on RabbitMQ."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from unijob.adapter import BackendURL, Capabilities, Envelope, Worker
from unijob_engine.managed import CAPABILITIES, namespace_of
from unijob_engine.rabbitmq.address import Address
from unijob_engine.rabbitmq.queues import RabbitMQQueues
from unijob_engine.rabbitmq.topology import FRONT, Topology

_CAPABILITIES = replace(CAPABILITIES, supplied=CAPABILITIES.supplied - {"priority"})

Rendered = tuple[bytes, dict[str, Any], dict[str, Any]]


class RabbitMQEngine(RabbitMQQueues):
    skips_paused_queues = True

    def __init__(
        self,
        url: BackendURL,
        prefix: str | None,
        format: Callable[[Envelope, str], Rendered],
        work: "Callable[[RabbitMQEngine, Worker], None]",
    ) -> None:
        """`format` gives the backend's message for an envelope on a queue of that name."""
        self.name, self.namespace = str(url), namespace_of(url, prefix)
        super().__init__(url, [Address.of(url)], Topology(self.namespace))
        self._format, self._work = format, work
        self._back_by = 0.0
        """By this time, every job that was sent to the front after a wait is in its queue."""

    def capabilities(self, queue: str) -> Capabilities:
        return _CAPABILITIES

    def render(self, envelope: Envelope) -> Rendered:
        return self._format(envelope, self.topology.ready(envelope.queue))

    def work(self, worker: Worker) -> None:
        self._work(self, worker)

    def send_to_front(self, envelope: Envelope, wait: float, headers: dict[str, Any]) -> None:
        """Send a job that has had its turn, so that it need not queue up again."""
        due = time.time() + wait if wait else 0
        self._back_by = max(self._back_by, due + 1)
        self._publish(
            [envelope], lambda connection, each: self._message(connection, each, due, FRONT, headers), patient=True
        )

    def busy(self, queues: Sequence[str]) -> bool:
        return super().busy(queues) or time.time() < self._back_by  # a job that was sent to the front is due

    def destroy(self) -> None:
        with self._alone() as connection:
            self.topology.delete(connection, self._directory(connection))
