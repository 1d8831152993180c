"""Sending what tracing libraries have buffered, before a kill would lose it."""

import _thread
import logging
import sys
from dataclasses import dataclass, field
from typing import Any

from unijob._runtime import runtime

log = logging.getLogger("unijob")

FLUSH_TIME = 3.0


@dataclass
class TracerProviders:
    """The OpenTelemetry providers that unijob was given, besides the global one."""

    given: list[Any] = field(default_factory=list)


def flush_before_a_kill(provider: Any) -> None:
    given = runtime[TracerProviders].given
    if provider not in given:
        given.append(provider)


def flush_soon() -> None:
    """Flush in another thread, since the job's own may never come back. A signal's handler may call this."""
    if "opentelemetry.trace" in sys.modules or "sentry_sdk" in sys.modules:
        _thread.start_new_thread(flush_telemetry, ())  # `threading` takes locks that the job may hold just now


def flush_telemetry() -> None:
    """It imports nothing: a library that the application has not loaded has nothing buffered."""
    providers = list(runtime[TracerProviders].given)
    if trace := sys.modules.get("opentelemetry.trace"):
        providers.append(trace.get_tracer_provider())
    try:
        for provider in providers:
            if hasattr(provider, "force_flush"):  # only the SDK's has that
                provider.force_flush(int(FLUSH_TIME * 1000))
        if sentry := sys.modules.get("sentry_sdk"):
            sentry.flush(FLUSH_TIME)
    except Exception:
        log.exception("The buffered spans of a job process were not sent.")
