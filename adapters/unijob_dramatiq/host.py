"""A host's Dramatiq broker, of any kind.

On Redis and RabbitMQ, unijob writes the message that the middleware has seen: the broker's `enqueue` waits for no
confirm, and makes a worker consume the queue that it sends to. Delayed jobs are held by unijob, since in Dramatiq's
delay queues distant jobs block near ones.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dramatiq.brokers.stub import StubBroker

from unijob.adapter import (
    BackendURL,
    Capabilities,
    Counts,
    Envelope,
    StoreBackedAdapter,
    TimeoutLevel,
)
from unijob_dramatiq.native import message_for

_RESERVED = (".DQ", ".XQ", ".msgs")
DEAD_LETTER_QUEUES = "Dramatiq's .XQ queues"
ENDLESS = "Dramatiq counts no deliveries, so a job that kills its process stops the worker and comes back without end."


def capabilities_of(queue: str, *, priority: bool, fix: str) -> Capabilities:
    return Capabilities(
        queue=not queue.endswith(_RESERVED),
        priority=priority,
        timeout=TimeoutLevel.PYTHON,
        supplied=frozenset({"delay", "timeout", "retry"}),
        fixes={"queue": f"Dramatiq keeps names that end in {', '.join(_RESERVED)} for itself.", "priority": fix},
    )


class HostOnAnyBroker(StoreBackedAdapter):
    """The broker's own `enqueue` publishes, and the store keeps what has to wait."""

    def __init__(self, broker: Any) -> None:
        self._broker = broker
        self._unheard = _without_hooks(broker)
        self.name = type(broker).__name__
        self.host = f"dramatiq {getattr(broker, 'namespace', '')}"

    def capabilities(self, queue: str) -> Capabilities:
        return capabilities_of(queue, priority=False, fix="This broker has none; use RabbitmqBroker(max_priority=9).")

    def store(self) -> str | None:
        return "memory://" if isinstance(self._broker, StubBroker) else None

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        return {queue: replace(self.holding.counts(queue), ready=None, running=None) for queue in queues}

    def risks(self, queues: Sequence[str]) -> list[str]:
        return [*self.holding.store.risks(), f"{ENDLESS} On Redis and RabbitMQ, unijob counts them."]

    def publish(self, envelope: Envelope) -> None:
        with BackendURL(f"dramatiq:///{self.name}").translating(Exception):  # each broker has errors of its own
            self._broker.declare_queue(envelope.queue)
            self._unheard.enqueue(message_for(envelope, {}))


def _without_hooks(broker: Any) -> Any:
    """Give a twin of the broker, with the same state, whose middleware does not hear of what is enqueued on it.

    The middleware has seen each job at its call. Now it would add the tenant of whoever is sending the job on.
    """

    class Unheard(type(broker)):  # type: ignore[misc]
        def emit_before(self, signal: str, *args: Any, **kwargs: Any) -> None:
            if signal != "enqueue":
                broker.emit_before(signal, *args, **kwargs)

        def emit_after(self, signal: str, *args: Any, **kwargs: Any) -> None:
            if signal != "enqueue":
                broker.emit_after(signal, *args, **kwargs)

    unheard = object.__new__(Unheard)
    unheard.__dict__ = broker.__dict__
    return unheard
