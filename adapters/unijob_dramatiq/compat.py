"""Dramatiq's private names, and what differs between its versions."""

from typing import Any


def queue_arguments(broker: Any, queue: str) -> dict[str, Any]:
    """Give the arguments that a RabbitmqBroker declares a queue with. With others, its own declaration would fail."""
    return dict(broker._build_queue_arguments(queue))
