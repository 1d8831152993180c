"""A host's Dramatiq broker, of any kind.

On Redis and RabbitMQ, unijob writes the message that the middleware has seen: the broker's `enqueue` waits for no
confirm, and makes a worker consume the queue that it sends to. Delayed jobs are held by unijob, since in Dramatiq's
delay queues distant jobs block near ones.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from unijob.adapter import Adapter, BackendURL, Capabilities, Counts, Envelope, Holding, Parked, TimeoutLevel
from unijob.errors import ConfigurationError
from unijob_dramatiq.native import message_for

_RESERVED = (".DQ", ".XQ", ".msgs")
DEAD = "Dramatiq's .XQ queues"
ENDLESS = (
    "Dramatiq counts no deliveries, so a job that kills its process stops the worker and comes back without end. "
    "No setting mends this; a dramatiq+redis:// or dramatiq+amqp:// URL does."
)


def capabilities_of(queue: str, *, priority: bool, fix: str) -> Capabilities:
    return Capabilities(
        queue=not queue.endswith(_RESERVED),
        priority=priority,
        timeout=TimeoutLevel.PYTHON,
        supplied=frozenset({"delay", "timeout", "retry"}),
        fixes={"queue": f"Dramatiq keeps names that end in {', '.join(_RESERVED)} for itself.", "priority": fix},
    )


class HostOnAnyBroker(Adapter):
    """The broker's own `enqueue` publishes, and the store keeps what has to wait."""

    batch_size = 1

    def __init__(self, broker: Any) -> None:
        self._broker, self.name = broker, type(broker).__name__

    @cached_property
    def holding(self) -> Holding:
        host = f"dramatiq {getattr(self._broker, 'namespace', '')}"
        if holding := Holding.of(self, host, lambda envelope, front: self._publish(envelope)):
            return holding
        raise ConfigurationError(
            f"A {self.name} cannot keep delayed and failed jobs, so they need a store; give configure(store=URL), of a "
            "Redis or a database. In tests, configure inline:// instead."
        )

    def capabilities(self, queue: str) -> Capabilities:
        return capabilities_of(queue, priority=False, fix="This broker has none; use RabbitmqBroker(max_priority=9).")

    def send(self, envelopes: Sequence[Envelope]) -> None:
        for envelope in envelopes:
            if not self.holding.delay(envelope):
                self._publish(envelope)

    def park(self, parked: Parked) -> None:
        self.holding.park(parked)

    def sweep_parked(self, visit: Any) -> None:
        self.holding.sweep_parked(visit)

    def find_parked(self, id: str, visit: Any) -> None:
        self.holding.find_parked(id, visit)

    def promote_due(self) -> None:
        self.holding.promote_due()

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        return {queue: replace(self.holding.counts(queue), ready=None, running=None) for queue in queues}

    def risks(self, queues: Sequence[str]) -> list[str]:
        return [*self.holding.store.risks(), ENDLESS]

    def _publish(self, envelope: Envelope) -> None:
        with BackendURL(f"dramatiq:///{self.name}").translating(Exception):  # each broker has errors of its own
            self._broker.declare_queue(envelope.queue)
            self._broker.enqueue(message_for(envelope, {}))
