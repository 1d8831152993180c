"""Huey's private names, and what differs between its versions."""

import logging
from collections.abc import Callable
from typing import Any

from huey import Huey
from huey.consumer import Consumer

log = logging.getLogger("unijob")


class ConsumerWithoutSignals(Consumer):
    def _set_signal_handlers(self) -> None:
        """`unijob worker` has the signals."""


def replace_task(huey: Huey, name: str, task_class: type) -> None:
    """Huey's `unregister` would also end a periodic task's schedule."""
    huey._registry._registry[name] = task_class


def stop_flag_of(huey: Huey) -> Callable[[], bool]:
    """A test for whether its consumer is stopping. Huey passes that to no task and no hook."""
    create, flags = huey.create_consumer, []

    def create_consumer(**options: Any) -> Any:
        consumer = create(**options)
        flags.append(consumer.stop_flag)
        return consumer

    @huey.on_startup(name="unijob")  # type: ignore[untyped-decorator]
    def require_a_flag() -> None:
        if not flags:
            log.warning("This consumer was not made by huey.create_consumer(), so jobs will not learn of its stop.")

    huey.create_consumer = create_consumer
    return lambda: bool(flags) and flags[-1].is_set()
