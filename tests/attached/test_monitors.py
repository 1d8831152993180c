"""What the host's own tools see, with their real clients."""

import json
import os
import sys

import pytest

from unijob_contract import jobs

pytestmark = pytest.mark.newest

SENTRY = """
import json, os, sentry_sdk

class ToAFile(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            with open(os.environ["TEST_JOURNAL"] + ".sentry", "a") as file:
                file.write(json.dumps(event, default=str) + "\\n")

# Left to itself, Sentry would import each of the many libraries that the tests have installed.
sentry_sdk.integrations._AUTO_ENABLING_INTEGRATIONS[:] = [
    name for name in sentry_sdk.integrations._AUTO_ENABLING_INTEGRATIONS
    if name.split(".")[2] in ("celery", "dramatiq", "huey", "redis", "rq")
]
sentry_sdk.init("http://key@127.0.0.1/1", transport=ToAFile)
sentry_sdk.set_tag("region", "north")

import unijob

@unijob.around_perform
def describe(run):
    sentry_sdk.set_tag("attempt", run.attempt)
    sentry_sdk.set_user({"id": "ada"})
    sentry_sdk.add_breadcrumb(message=f"in attempt {run.attempt}")
    yield
"""
TRACING = """
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from unijob_contract import journal

class ToTheJournal(SpanProcessor):
    def on_end(self, span):
        journal.write_outside("span", name=span.name, trace=span.context.trace_id, failed=not span.status.is_ok)

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(ToTheJournal())
CeleryInstrumentor().instrument()
"""
HOSTS = ["attached-celery+redis", "attached-rq+redis", "attached-dramatiq+redis", "attached-huey+sqlite"]


def first_of_all(site, monkeypatch, code):
    """Each process that is started from now on runs it."""
    (early := site.folder / "early").mkdir()
    (early / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(early), prepend=os.pathsep)


def produce(site, code):
    load = f"import {site.module}" if hasattr(site, "module") else "import unijob_contract.configured"
    producer = site.launch([sys.executable, "-c", f"{load}; from unijob_contract import jobs; {code}"])
    assert producer.wait() == 0, producer.log
    return producer.log.strip()


def events():
    path = os.environ["TEST_JOURNAL"] + ".sentry"
    with open(path, "a+") as file:
        file.seek(0)
        return [json.loads(line) for line in file if line.endswith("\n")]


@pytest.mark.parametrize("name", [*HOSTS, "celery+redis"])
def test_sentry_gets_one_event_for_a_parked_job_and_none_for_a_retry(make_site, monkeypatch, name):
    site = make_site(name)
    first_of_all(site, monkeypatch, SENTRY)
    sent = "jobs.ruled.enqueue('parked', ['OSError'] * 3); import sentry_sdk; print(sentry_sdk.get_traceparent())"
    trace = produce(site, sent).partition("-")[0]
    worker = site.start()
    site.until(site.parked)
    jobs.note.enqueue("after")
    site.wait("after")
    worker.stop()

    [event] = events()
    [error] = event["exception"]["values"]
    assert (error["type"], error["stacktrace"]["frames"][-1]["function"]) == ("OSError", "_follow")
    assert (event["transaction"], event["contexts"]["trace"]["trace_id"]) == (jobs.ruled.name, trace)
    assert event["tags"]["region"] == "north"
    assert event["tags"]["attempt"] in (3, "3")
    assert event["user"]["id"] == "ada"
    crumbs = [crumb.get("message") or "" for crumb in event["breadcrumbs"]["values"]]
    assert [crumb for crumb in crumbs if crumb.startswith("in attempt")] == ["in attempt 3"]


@pytest.mark.parametrize("name", ["attached-celery+redis", "huey+sqlite"])
def test_sentry_gets_one_event_without_frames_for_a_kill(make_site, monkeypatch, name):
    site = make_site(name, **{"tuning": {"conf": {"worker_lost_wait": 0.1}}} if "attached" in name else {})
    first_of_all(site, monkeypatch, SENTRY)
    site.adapter.send([jobs.dies.prepare("dies").envelope().replace(crashes=4)])
    worker = site.start()
    site.until(site.parked)
    jobs.note.enqueue("after")
    site.wait("after")
    worker.stop()

    [event] = [each for each in events() if each.get("transaction") == jobs.dies.name]
    assert [(error["type"], error.get("stacktrace")) for error in event["exception"]["values"]] == [
        ("JobCrashed", None)
    ]
    assert [each for each in events() if "exception" in each] == [event]


def test_celerys_spans_name_the_job_in_the_senders_trace(make_site, monkeypatch):
    site = make_site("attached-celery+redis")
    first_of_all(site, monkeypatch, TRACING)
    produce(site, "jobs.fails.using(wait=0.5).enqueue('bad')")
    site.start()

    sent, run = site.wait("span", 2)
    assert (run.name, run.trace, run.failed) == (f"run/{jobs.fails.name}", sent.trace, True)


@pytest.mark.parametrize("name", HOSTS)
def test_a_failure_is_logged_although_dictconfig_has_disabled_the_loggers(make_site, name):
    site = make_site(name)
    (site.folder / "quiet.py").write_text("""
import logging.config, unijob

@unijob.around_perform
def configure(run):
    logging.config.dictConfig({"version": 1, "root": {"handlers": ["file"]}, "handlers": {
        "file": {"class": "logging.FileHandler", "filename": "failures.log"}}})
    yield
""")
    bad = jobs.fails.enqueue("bad")
    site.start(TEST_PRELOAD="quiet", PYTHONPATH=os.pathsep.join([str(site.folder), os.environ["PYTHONPATH"]]))
    site.wait("bad")
    site.until(
        lambda: f"[{bad.id}] failed on attempt 1 (parked): ValueError" in (site.folder / "failures.log").read_text()
    )
