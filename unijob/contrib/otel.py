"""OpenTelemetry: a producer span for each enqueue and a consumer span for each run, in the enqueuer's trace."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from unijob._execute.step_log import Interrupted
from unijob._hooks import context
from unijob._hooks.events import Event, subscribe
from unijob._hooks.flushing import flush_before_a_kill
from unijob._hooks.hooks import around_perform, before_enqueue
from unijob._job.run import Later, Run
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope
from unijob.errors import JobCancelled, Skip

_CARRIED_AS = "opentelemetry"


@dataclass
class _Tracing:
    provider: Any = None
    sending: dict[str, Span] = field(default_factory=dict)


def install(tracer_provider: Any = None) -> None:
    """Call it in producers and workers, before other hooks are registered, so that their work is in the span."""
    runtime[_Tracing].provider = tracer_provider
    if tracer_provider is not None:
        flush_before_a_kill(tracer_provider)
    before_enqueue(_start_sending)
    subscribe(_end_sending)
    around_perform(_processing)


def _attributes(envelope: Envelope, operation: str) -> dict[str, Any]:
    return {
        "messaging.system": "unijob",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": envelope.queue,
        "messaging.message.id": envelope.id,
        "messaging.unijob.job": envelope.job,
        "messaging.unijob.attempt": envelope.attempt,
    }


def _start_sending(envelope: Envelope) -> Envelope:
    tracer = trace.get_tracer("unijob", tracer_provider=runtime[_Tracing].provider)
    span = tracer.start_span(f"send {envelope.queue}", kind=SpanKind.PRODUCER, attributes=_attributes(envelope, "send"))
    runtime[_Tracing].sending[envelope.id] = span
    headers: dict[str, str] = {}
    propagate.inject(headers, trace.set_span_in_context(span))
    return context.with_value(envelope, _CARRIED_AS, headers)


def _end_sending(event: Event) -> None:
    if event.name != "deferred" and (span := runtime[_Tracing].sending.pop(event.envelope.id, None)):
        span.set_attribute("messaging.unijob.outcome", event.name)
        if event.error:
            span.set_attribute("error.type", event.error.type)
            span.set_status(StatusCode.ERROR)
        span.end()


def _processing(run: Run) -> Iterator[None]:
    # From an empty context: a message without a trace must not join whichever one this thread was in.
    parent = propagate.extract(context.stored(run.envelope).get(_CARRIED_AS) or {}, otel_context.Context())
    sender = trace.get_current_span(parent).get_span_context()
    token = otel_context.attach(parent)
    try:
        with trace.get_tracer("unijob", tracer_provider=runtime[_Tracing].provider).start_as_current_span(
            f"process {run.queue}",
            kind=SpanKind.CONSUMER,
            attributes=_attributes(run.envelope, "process"),
            links=[trace.Link(sender)] if sender.is_valid else [],
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except (Later, Skip, Interrupted, JobCancelled):
                raise
            except BaseException as error:
                span.set_attribute("error.type", type(error).__qualname__)
                span.record_exception(error)
                span.set_status(StatusCode.ERROR)
                raise
    finally:
        otel_context.detach(token)
