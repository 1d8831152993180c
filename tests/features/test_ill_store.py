"""What workers and waiting callers do while the store is down, slow or frozen."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import unijob
from features import jobs
from unijob._config.settings import settings
from unijob._execute.deliver import deliver
from unijob._features.cancel.requests import Requests
from unijob_contract import journal
from unijob_contract.jobs import mail, note
from unijob_contract.waiting import wait_for


@pytest.mark.parametrize("name", ["huey+sqlite", "attached-dramatiq+amqp", "attached-huey+sqlite"])
def test_a_worker_that_starts_in_an_outage_starts_no_job_until_it_has_read_the_store(hasty, make_site, server, name):
    site, store = make_site(name, app="features.jobs"), server("redis")
    site.configure(store=store.url, queue_prefix=site.prefix)  # so that the pause holds for no other test
    unijob.cancel(note.enqueue("cancelled").id)
    if site.adapter.capabilities("mail").queue:  # a Huey has only one
        unijob.pause("mail")
        mail.enqueue("paused")
    note.enqueue("plain")
    with ThreadPoolExecutor() as threads:
        with store.stopped():
            sent = jobs.brief.enqueue("sent in the outage", 0)
            found = threads.submit(unijob.Result(sent.id).wait, 60)
            worker = site.start()
            site.until(lambda: "starts no job until it has read" in worker.log)
            if "attached" in name:
                site.until(lambda: "waits for the store" in worker.log)
            assert site.marks() == []
        assert found.result().state == "succeeded"
    site.wait("plain")
    assert sorted(site.marks()) == ["plain", "sent in the outage"]


def test_a_frozen_store_holds_up_only_the_jobs_that_use_it(make_site, server):
    site, store = make_site("huey+sqlite", app="features.jobs"), server("redis")
    site.configure(store=store.url)
    worker = site.start_idle()
    with store.frozen():
        site.until(lambda: "goes by the cancels that it has last read" in worker.log)
        site.adapter.send([jobs.brief.prepare("kept", 0).envelope() for _ in range(30)])
        note.enqueue("plain")
        site.wait("plain", seconds=25)  # each job before it would take 2 s or more to find the store frozen
        assert site.marks()[1:] == ["plain"]
    site.wait("kept", 30)


def test_after_the_first_reading_no_plain_job_waits_for_a_slow_store(make_site, monkeypatch, caplog):
    site = make_site("huey+sqlite")
    store, asked = settings().opened_store, []

    def slow_peek(key, peek=store.peek):
        asked.append(threading.current_thread())
        time.sleep(1.1)
        return peek(key)

    def run_a_job():
        deliver(site.adapter, note.prepare("plain").envelope().dumps(), "default")

    run_a_job()
    monkeypatch.setattr(store, "peek", slow_peek)
    wait_for(lambda: run_a_job() or "goes by the cancels that it has last read" in caplog.text, 20)

    assert threading.current_thread() not in asked
    assert Requests.of(store).known
    assert set(journal.marks()) == {"plain"}


def test_waiting_for_a_result_that_is_unknown_ends_with_the_reason(make_site):
    make_site("huey+sqlite")
    with pytest.raises(TimeoutError, match=r"still unknown.*no keep_result"):
        unijob.result(note.enqueue("not kept").id).wait(0.05)
    assert unijob.result("not an id").wait().state == "unknown"
