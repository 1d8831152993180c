"""Huey's private names, and what differs between its versions."""

import inspect
import logging
from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode

from huey import Huey, exceptions
from huey.consumer_options import ConsumerConfig

log = logging.getLogger("unijob")

GRACEFUL_AT_SIGTERM = ["--graceful-signal", "TERM"] if hasattr(ConsumerConfig(), "graceful_signal") else []
"""These options make the consumer stop gracefully at SIGTERM. An older one does so only at SIGINT."""

TaskTimeout: type[Exception] = getattr(exceptions, "TaskTimeout", TimeoutError)
"""Huey 2 has no timeouts."""

EXPECTED_ERRORS = (
    exceptions.CancelExecution,
    exceptions.TaskLockedException,
    getattr(exceptions, "RateLimitExceeded", exceptions.TaskLockedException),
)
"""With these a task declines to run, which Huey does not report as an error."""


def replace_task(huey: Huey, name: str, task_class: type) -> None:
    """Huey's `unregister` would also end a periodic task's schedule."""
    huey._registry._registry[name] = task_class


def stop_flag_of(huey: Huey) -> Callable[[], bool]:
    """Return a test for whether its consumer is stopping. Huey passes that to no task and no hook."""
    create = huey.create_consumer
    flags = []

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


def receipt_of(task: Any) -> Any:
    """Return what a storage that acknowledges gave with the task. Tasks have that from Huey 3.5.5 on."""
    return getattr(task, "receipt", None)


def is_in_a_chord(message: Any) -> bool:
    return bool(getattr(message, "chord_config", None))


def postgresql_url(storage: Any) -> str | None:
    """Return the URL of Huey's PostgreSQL storage, which came with Huey 3, unless a function makes its connections."""
    if not hasattr(storage, "connection_params") or not hasattr(storage, "dsn") or storage.connection:
        return None
    from psycopg.conninfo import conninfo_to_dict

    return f"postgresql+psycopg://?{urlencode(conninfo_to_dict(storage.dsn or '', **storage.connection_params))}"


def task_classes(huey: Huey) -> dict[str, Any]:
    return dict(huey._registry._registry)


def task_class(huey: Huey, name: str) -> Any:
    return huey._registry._registry.get(name)


def name_of(huey: Huey, task: Any) -> str:
    return str(huey._registry.task_to_string(type(task)))


def emit(huey: Huey, signal: str, task: Any) -> None:
    huey._emit(signal, task)


def execute_unchecked(huey: Huey, task: Any) -> None:
    """Run a task, whether or not it is due, revoked or expired, and without the signal for its start."""
    huey._execute(task, huey._get_timestamp())


def skip_in_its_chord(huey: Huey, task: Any) -> None:
    """Count a task that will not run. Huey 2 has no chords."""
    if hasattr(huey, "_abort_chord_member"):
        from huey.utils import SKIPPED

        huey._abort_chord_member(task, SKIPPED)


def startup_hooks(huey: Huey) -> dict[str, Callable[[], object]]:
    return dict(huey._startup)


def shutdown_hooks(huey: Huey) -> dict[str, Callable[[], object]]:
    return dict(huey._shutdown)


def handlers_of(huey: Huey) -> list[tuple[str, Callable[..., object]]]:
    """Return what Huey calls around each task, with the name of its signal or hook."""
    by_event = {
        **huey._signal.receivers,
        "pre_execute": huey._pre_execute.values(),
        "post_execute": huey._post_execute.values(),
    }
    return [(event, handler) for event, handlers in by_event.items() for handler in handlers]


def function_of(task_class: Any) -> Any:
    """Return a task's function, which only the closure of its `execute` has."""
    return inspect.getclosurevars(task_class.execute).nonlocals.get("func", task_class.execute)


def crontab_of(task_class: Any) -> list[list[int]]:
    """Return a periodic task's minutes, hours, days, months and weekdays, or nothing if it has a test of its own."""
    test = inspect.getclosurevars(task_class.validate_datetime).nonlocals.get("validate_datetime")
    if not inspect.isfunction(test):
        return []
    found = inspect.getclosurevars(test).nonlocals.get("cron_settings")
    if not found:
        return []
    months, days, weekdays, hours, minutes = found
    return [minutes, hours, days, months, sorted({day % 7 for day in weekdays})]
