"""One event for each change of a job's state, and the log lines that come from them."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from unijob._config.settings import settings
from unijob._hooks.hooks import same_function
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob.errors import ConfigurationError

log = logging.getLogger("unijob")

Name = Literal[
    "deferred",
    "outboxed",
    "planned",
    "enqueued",
    "skipped",
    "dropped",
    "enqueue_failed",
    "started",
    "succeeded",
    "retried",
    "postponed",
    "blocked",
    "interrupted",
    "discarded",
    "cancelled",
    "parked",
]


@dataclass(frozen=True)
class Event:
    """`error` is set where one led to it, and `duration`, in seconds, on the outcome of a run."""

    name: Name
    envelope: Envelope
    error: Failure | None = None
    duration: float | None = None


Listener = TypeVar("Listener", bound=Callable[[Event], object])


@dataclass
class Subscribed:
    listeners: list[Callable[[Event], object]] = field(default_factory=list)


def subscribe(listener: Listener) -> Listener:
    """Call `listener(event)` for every event in this process. Its errors are logged, and change nothing.

    @unijob.subscribe
    def count(event: unijob.Event) -> None:
        statsd.increment(f"{event.envelope.job}.{event.name}")
    """
    if not callable(listener) or inspect.iscoroutinefunction(listener):
        raise ConfigurationError("A listener is a plain function of one event.")
    unsubscribe(listener)
    runtime[Subscribed].listeners.append(listener)
    return listener


def unsubscribe(listener: Callable[[Event], object]) -> None:
    """Stop calling a listener."""
    runtime[Subscribed].listeners[:] = [
        each for each in runtime[Subscribed].listeners if not same_function(each, listener)
    ]


def anyone_listens() -> bool:
    return bool(runtime[Subscribed].listeners) or log.isEnabledFor(logging.DEBUG)


def emit(name: Name, envelope: Envelope, error: Failure | None = None, duration: float | None = None) -> None:
    if not (name in _LOUD or anyone_listens()):
        return
    event = Event(name, envelope, error, duration)
    _log(event)
    for listener in tuple(runtime[Subscribed].listeners):
        try:
            listener(event)
        except Exception:
            log.exception("The listener %s failed on the event %s.", getattr(listener, "__qualname__", "?"), name)


# A run's failure is logged with its answer, and a send's is raised.
_LOUD = {"dropped": "was dropped, since its transaction rolled back"}


def _log(event: Event) -> None:
    what = _LOUD.get(event.name, event.name)
    if event.duration is not None:
        what += f" after {event.duration:.3f} s"
    log.log(logging.WARNING if event.name in _LOUD else logging.DEBUG, "%s %s", title(event.envelope), what)


def title(envelope: Envelope) -> str:
    shown = settings().log_arguments and printable(bytes(envelope.arguments).decode()[:1000])
    return f"{envelope.job}[{envelope.id}]{f' {shown}' if shown else ''}"


def printable(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would obey."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
