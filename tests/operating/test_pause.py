import time

import pytest

import unijob
from features.conftest import HOSTS, URLS
from unijob._admin import jobs as listing
from unijob._admin.status import standing
from unijob._features.pause.pauses import State
from unijob_contract import jobs, journal


def ran(site):
    return [mark for mark in site.marks() if isinstance(mark, int)]


@pytest.mark.parametrize("name", [*URLS, *HOSTS])
def test_a_pause_holds_for_new_and_running_workers_and_keeps_the_order(featured, name):
    site = featured(name)
    unijob.pause("def*")
    unijob.enqueue_all(jobs.note.prepare(n) for n in range(6))
    site.start()
    if name.startswith("attached"):
        site.until(lambda: site.counts().ready == 0 and standing(site.adapter).queues["default"].ready == 6)
    else:
        jobs.mail.enqueue("another queue")
        site.wait("another queue")
    found = standing(site.adapter)
    assert (found.queues["default"].paused, found.queues["default"].ready, found.drained) == (True, 6, False)
    assert ran(site) == []

    unijob.enqueue_all(jobs.note.prepare(n) for n in range(6, 12))  # a stock worker is still taking these
    unijob.resume("default")
    jobs.note.enqueue(12)
    site.until(lambda: len(ran(site)) >= 13)
    if name == "attached-dramatiq+amqp":  # its worker has several threads
        assert sorted(ran(site)) == list(range(13))
        return
    assert ran(site) == list(range(13))

    unijob.pause("default")
    holds_from = time.time() + 2
    site.until(lambda: time.time() > holds_from)
    jobs.note.enqueue(13)
    site.until(lambda: time.time() > holds_from + 1)
    resumed = time.time()
    unijob.resume("*")
    assert site.wait(13)[0].at > resumed


def test_a_hosts_own_tasks_go_on_and_jobs_that_are_set_aside_are_listed(featured):
    site = featured("attached-huey+sqlite")
    assert site.command("pause", "default", "mial").stdout.splitlines() == [
        "Paused default.",
        "Paused mial. No queue has that name yet. Did you mean 'mail'?",
    ]
    assert "Also paused, though no queue has that name: mial." in site.command("status").stdout
    sent = jobs.note.enqueue("paused")
    site.host.tasks["default"]("note", "the host's own")
    site.start()
    site.wait("the host's own")
    assert [each.id for each in listing.page({"default": site.adapter}, "ready").jobs] == [sent.id]
    assert standing(site.adapter).queues["default"].latency > 0
    site.command("resume", "default")
    site.wait("paused")


def test_burst_ignores_a_paused_queue(make_site):
    site = make_site("huey+sqlite")
    unijob.pause("mail")
    jobs.mail.enqueue("paused"), jobs.note.enqueue("runs")
    site.drain()
    assert (site.marks(), site.counts("mail").ready) == (["runs"], 1)


def test_a_test_can_pause_its_queue(job_queue):
    unijob.pause("default")
    jobs.note.enqueue("paused")
    job_queue.drain()
    assert journal.marks() == []
    unijob.resume("default")
    job_queue.drain()
    assert journal.marks() == ["paused"]


def test_the_last_rule_that_matches_decides():
    state = State()
    for glob, pauses in [("a", True), ("tenant-*", True), ("tenant-1", False), ("tenant-?", False), ("tenant-2", True)]:
        state.add_rule(glob, pauses=pauses)
    assert list(filter(state.is_paused, ["a", "b", "tenant-1", "tenant-2", "tenant-33"])) == [
        "a",
        "tenant-2",
        "tenant-33",
    ]
    state.add_rule("*", pauses=False)
    assert state.rules == []


def test_what_cannot_be_paused_is_refused():
    with pytest.raises(unijob.ConfigurationError, match="no queue to pause"):
        unijob.pause("default")
    unijob.configure("celery+amqp://127.0.0.1:1")
    with pytest.raises(unijob.ConfigurationError, match="needs a store"):
        unijob.pause("default")
    with pytest.raises(unijob.InvalidArguments):
        unijob.pause(["default"])
