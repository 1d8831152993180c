"""Dramatiq's private names, and what differs between its versions."""

import copy
import threading
from typing import Any


def queue_arguments(broker: Any, queue: str) -> dict[str, Any]:
    """Give the arguments that a RabbitmqBroker declares a queue with. With others, its own declaration would fail."""
    return dict(broker._build_queue_arguments(queue))


def confirming_copy(broker: Any) -> Any:
    """Give a copy of the broker that has no middleware. On RabbitMQ, it has its own channels, which await confirms."""
    twin = copy.copy(broker)
    twin.middleware = []
    if hasattr(broker, "confirm_delivery"):
        twin.confirm_delivery = True
        twin.state, twin.connections, twin.channels = threading.local(), set(), set()
    return twin
