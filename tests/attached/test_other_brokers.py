"""Brokers that only the host's backend knows."""

import tempfile
import time

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker

import unijob
from support.hosted import Hosted
from support.servers import Redis
from unijob._matrix.subject import Order
from unijob_contract import jobs, journal
from unijob_contract.waiting import wait_for
from unijob_dramatiq import DramatiqAdapter


@pytest.fixture
def on_sqs(make_site, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    site = make_site("attached-celery+sqs")
    site.tuning = {"conf": {**site.tuning["conf"], "task_default_queue": site.prefix}}
    site.configure()
    return site


def keeps_the_promises(site):
    site.host.send(Order("note", "native"))
    jobs.ruled.enqueue("retried", ["OSError"])
    jobs.stalls.enqueue("cpu")
    bad = jobs.fails.enqueue("bad")
    sent = time.time()
    jobs.note.using(wait=1.5).enqueue("delayed")
    site.start("default")

    assert site.wait("delayed")[0].at >= sent + 1.5
    site.wait("native"), site.wait("cpu"), site.wait("retried", 2)
    assert [each.id for each in site.until(site.parked)] == [bad.id]
    assert site.report("failed", "retry", "--all") == {"retried": [bad.id]}
    site.wait("bad", 2)
    assert (site.counts().failed, site.counts().delayed, len(site.entries("delayed"))) == (0, 0, 1)


@pytest.mark.newest
def test_celery_on_sqs(on_sqs):
    on_sqs.configure(store=f"sqlite:///{on_sqs.folder}/store.db")
    with pytest.raises(unijob.UnsupportedOption, match="priority"):
        jobs.note.using(priority=0).enqueue("refused")
    keeps_the_promises(on_sqs)


@pytest.mark.newest
def test_a_delay_beyond_that_of_sqs_runs_once_and_is_never_early(on_sqs):
    on_sqs.configure(store=f"sqlite:///{on_sqs.folder}/store.db")
    due = time.time() + 3600
    jobs.note.using(wait=3600).enqueue("in an hour")  # SQS delays a message by 15 minutes at the most
    assert on_sqs.counts().delayed == 1
    for _ in range(2):
        on_sqs.start("default", TEST_PRELOAD="support.later", TEST_SECONDS_AHEAD="3590")

    assert on_sqs.wait("in an hour")[0].at >= due
    jobs.note.using(wait=3592).enqueue("after")
    on_sqs.wait("after")
    assert len(on_sqs.entries("in an hour")) == 1


@pytest.mark.newest
def test_without_a_store_sqs_refuses_jobs_and_the_hosts_tasks_go_on(on_sqs):
    with pytest.raises(unijob.ConfigurationError, match=r"configure\(store=URL\)"):
        jobs.note.enqueue("refused")
    on_sqs.host.send(Order("note", "native"))
    on_sqs.start("default")
    assert on_sqs.wait("native")


@pytest.mark.newest
def test_huey_on_postgresql(make_site):
    keeps_the_promises(make_site("attached-huey+postgresql"))


def test_celery_on_a_unix_socket(tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory() as short:  # a socket's path has about 100 characters

        class OnASocket(Redis):
            extra = ("--unixsocket", f"{short}/redis")

        with OnASocket(tmp_path / "redis") as server:
            site = Hosted("celery", tmp_path, server, {}, monkeypatch)
            site.url = f"redis+socket://{server.url[8:].partition('@')[0]}@{short}/redis"
            try:
                site.configure()
                keeps_the_promises(site)
            finally:
                site.close()


def test_dramatiq_on_a_broker_of_its_own(tmp_path):
    broker = StubBroker()
    unijob.configure(DramatiqAdapter(broker))  # a broker in memory has its store there too
    jobs.ruled.using(wait=0.2).enqueue("retried", ["OSError"])
    worker = dramatiq.Worker(broker, worker_timeout=50)
    worker.start()
    try:
        wait_for(lambda: journal.marks() == ["retried"] * 2, 20)
    finally:
        worker.stop()
