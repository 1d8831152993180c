"""Showing the real job to Sentry and to a backend's OpenTelemetry spans, whenever the application has loaded those."""

import sys
from contextlib import ExitStack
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


def running(job: str, envelope: Envelope) -> ExitStack | None:
    """Call it in the run's own context, and close what it gives after the run."""
    if trace := sys.modules.get("opentelemetry.trace"):
        span = trace.get_current_span()
        if "unijob.run" in getattr(span, "name", ""):
            span.update_name(span.name.replace("unijob.run", job))
    if not (sdk := _sentry()):
        return None
    with ExitStack() as entered:
        _enter(sdk, entered, job, envelope)
        return entered.pop_all()


def report(job: str, envelope: Envelope, error: BaseException) -> None:
    """Send the one event for a parked job."""
    if sdk := _sentry():
        with ExitStack() as entered:
            _enter(sdk, entered, job, envelope)
            sdk.capture_exception(error)
        sdk.flush(2)  # its process may be about to end


def _enter(sdk: Any, entered: ExitStack, job: str, envelope: Envelope) -> None:
    drop_repeats()
    entered.enter_context(sdk.isolation_scope())
    entered.enter_context(sdk.new_scope()).clear()  # of the span that the backend's integration has begun
    sdk.continue_trace({} if envelope.sealed else context.stored(envelope).get(_CARRIED_AS) or {})
    sdk.set_tag("unijob.id", envelope.id)
    sdk.get_isolation_scope().add_event_processor(lambda event, hint: event | {"transaction": job})


def drop_repeats() -> None:
    """The backend's integration would report the same failure again, with unijob's frames."""
    if sdk := _sentry():
        _install(sdk)


@cache
def _install(sdk: Any) -> None:
    def unless_reported(event: Any, hint: Any) -> Any:
        error = (hint.get("exc_info") or [None] * 2)[1]
        logged = getattr(hint.get("log_record"), "unijob_reported", False)
        return None if logged or (hasattr(error, "in_full") and getattr(error, "reported", False)) else event

    sdk.scope.add_global_event_processor(unless_reported)
