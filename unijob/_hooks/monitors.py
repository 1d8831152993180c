"""Showing the real job to Sentry and to a backend's OpenTelemetry spans, whenever the application has loaded those."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from unijob._hooks import context
from unijob._serialization.envelope import Envelope

_CARRIED_AS = "sentry"


def _sentry() -> Any:
    sdk = sys.modules.get("sentry_sdk")
    return sdk if sdk and hasattr(sdk, "isolation_scope") and sdk.get_client().is_active() else None


def with_trace(envelope: Envelope) -> Envelope:
    if not (sdk := _sentry()):
        return envelope
    headers = {"sentry-trace": sdk.get_traceparent(), "baggage": sdk.get_baggage()}
    return context.with_value(envelope, _CARRIED_AS, {name: value for name, value in headers.items() if value})


class SentryScopes:
    """Those of one run. They hold the tags, the user and the breadcrumbs that the job has set."""

    def __init__(self, sdk: Any, job: str, envelope: Envelope) -> None:
        drop_repeats()
        self._sdk = sdk
        with sdk.isolation_scope() as self._isolation, sdk.new_scope() as self._current:
            self._current.clear()  # of the span that the backend's integration has begun
            carried = {} if envelope.sealed else context.stored(envelope)
            sdk.continue_trace(carried.get(_CARRIED_AS) or {})
            sdk.set_tag("unijob.id", envelope.id)
            self._isolation.add_event_processor(lambda event, hint: event | {"transaction": job})

    @contextmanager
    def entered(self) -> Iterator[None]:
        with self._sdk.scope.use_isolation_scope(self._isolation), self._sdk.scope.use_scope(self._current):
            yield


def name_the_span(job: str) -> None:
    """Name a stock worker's span after the job that is about to run."""
    if trace := sys.modules.get("opentelemetry.trace"):
        span = trace.get_current_span()
        if "unijob.run" in getattr(span, "name", ""):
            span.update_name(span.name.replace("unijob.run", job))


def watch(job: str, envelope: Envelope) -> SentryScopes | None:
    """Enter the result around the run."""
    sdk = _sentry()
    return SentryScopes(sdk, job, envelope) if sdk else None


def report(job: str, envelope: Envelope, error: BaseException, scopes: SentryScopes | None) -> None:
    """Send the one event for a parked job. It has no `scopes` if it did not run in this process."""
    if sdk := _sentry():
        with (scopes or SentryScopes(sdk, job, envelope)).entered():
            sdk.capture_exception(error)
        sdk.flush(2)  # its process may be about to end


def drop_repeats() -> None:
    """The backend's integration would report the same failure again, with unijob's frames."""
    if sdk := _sentry():
        _install(sdk)


@cache
def _install(sdk: Any) -> None:
    def unless_reported(event: Any, hint: Any) -> Any:
        if getattr(hint.get("log_record"), "unijob_reported", False):
            return None
        _, error, _ = hint.get("exc_info") or (None, None, None)
        is_job_failed = hasattr(error, "in_full")  # its class stands above this module
        return None if is_job_failed and getattr(error, "reported", False) else event

    sdk.scope.add_global_event_processor(unless_reported)
