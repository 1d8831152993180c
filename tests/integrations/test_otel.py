import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from unijob.contrib import otel
from unijob_contract import jobs


@pytest.fixture
def tracing(own_hooks):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    otel.install(provider)
    return provider.get_tracer("test"), exporter.get_finished_spans


def test_sends_runs_retries_and_children_are_in_the_enqueuers_trace(job_queue, tracing):
    tracer, finished = tracing
    with tracer.start_as_current_span("request") as request:
        sent = jobs.ruled.using(queue="mail").enqueue("retried", ["OSError", "Later"])
        jobs.parent.enqueue("child")
    job_queue.drain(advance=60)

    assert {span.context.trace_id for span in finished()} == {request.context.trace_id}
    send, *runs = [span for span in finished() if span.attributes.get("messaging.message.id") == sent.id]
    assert (send.name, send.kind, send.parent.span_id) == ("send mail", SpanKind.PRODUCER, request.context.span_id)
    assert {(run.name, run.kind, run.parent.span_id) for run in runs} == {
        ("process mail", SpanKind.CONSUMER, send.context.span_id)
    }
    assert [run.status.status_code for run in runs] == [StatusCode.ERROR, StatusCode.UNSET, StatusCode.UNSET]
    assert (runs[0].attributes["error.type"], runs[0].attributes["messaging.operation.type"]) == ("OSError", "process")
    assert len(finished()) == 9


def test_a_message_without_a_trace_joins_none(job_queue, request):
    jobs.note.enqueue("untraced")
    tracer, finished = request.getfixturevalue("tracing")
    with tracer.start_as_current_span("unrelated"):
        job_queue.drain()
    assert [span.parent for span in finished()] == [None, None]
