"""Dramatiq's private names, and what differs between its versions."""

from typing import Any


def queue_arguments(broker: Any, queue: str) -> dict[str, Any]:
    """Those that a RabbitmqBroker declares it with. With any others, the worker's own declaration would fail."""
    return dict(broker._build_queue_arguments(queue))
