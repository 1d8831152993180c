"""A RabbitMQ set-up from a URL."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unijob.adapter import BackendURL, Envelope
from unijob_engine.managed import ManagedAdapter
from unijob_engine.rabbitmq.address import Address
from unijob_engine.rabbitmq.queues import RabbitMQQueues
from unijob_engine.rabbitmq.topology import FRONT, Topology


class RabbitMQAdapter(ManagedAdapter, RabbitMQQueues):
    can = replace(ManagedAdapter.can, supplied=ManagedAdapter.can.supplied - {"priority"})

    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        ManagedAdapter.__init__(self, url, prefix)
        RabbitMQQueues.__init__(self, url, [Address.of(url)], Topology(self.namespace))
        self._back_by = 0.0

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
