"""What jobs count and trace in a job process reaches the outside, even when that process is killed."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

import unijob
from core import crowd
from support.servers import free_port
from unijob_contract import jobs

APPLICATION = """
import unijob
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from prometheus_client import Counter, Gauge
from unijob.contrib import otel
from unijob_contract import journal

class ToTheJournal(SpanExporter):
    def export(self, spans):
        for span in spans:
            journal.write_outside("span", id=span.attributes["messaging.message.id"])

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(ToTheJournal(), schedule_delay_millis=600_000))
otel.install(provider)

calls = Counter("shop_calls", "Runs, and their events in the main process.", ["where"])
in_progress = Gauge("shop_in_progress", "Runs that have begun and not ended.")
unijob.subscribe(lambda event: event.name == "started" and calls.labels("listener").inc())

@unijob.around_perform
def count(run):
    calls.labels("job").inc()
    in_progress.inc()
    yield
    in_progress.dec()
"""


def test_spans_and_the_applications_metrics_outlive_each_kind_of_kill(make_site):
    site, address = make_site("huey+sqlite", app="telemetry,core.crowd"), f"127.0.0.1:{free_port()}"
    (site.folder / "telemetry.py").write_text(APPLICATION)

    def metrics():
        families = text_string_to_metric_families(httpx.get(f"http://{address}/metrics", trust_env=False).text)
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    def exported():
        return {each.id for each in site.entries("span")}

    worker = site.start("--http", address, "--grace", "0")
    site.until(lambda: "Worker ready" in worker.log)
    assert metrics()["unijob_runs_total", jobs.fails.name, "parked", "default"] == 0

    before_a_timeout = jobs.note.enqueue("first")
    stuck = crowd.swallows.enqueue()
    site.until(site.parked)
    assert exported() == {before_a_timeout.id}

    cancelled = crowd.until_cancelled.enqueue("to cancel")
    site.wait("to cancel")
    unijob.cancel(cancelled.id)
    before_the_stop = jobs.note.enqueue("second")
    jobs.held.enqueue("held")
    site.wait("held")
    assert exported() == {before_a_timeout.id, cancelled.id}

    found = metrics()
    assert found["unijob_runs_total", stuck.job, "parked", "default"] == 1
    assert found["shop_calls_total", "job"] == 5
    assert found["shop_calls_total", "listener"] == 5
    site.until(lambda: sum(value for key, value in metrics().items() if key[0] == "shop_in_progress") == 1)

    worker.stop()
    assert before_the_stop.id in exported()
