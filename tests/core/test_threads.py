"""`unijob worker -t`, and retiring job processes. They are the same behind every backend, so most tests use one."""

import sys
from collections import Counter
from itertools import accumulate

import psutil
import pytest

import unijob
from conftest import SET_UPS
from core import crowd
from unijob_contract import jobs, journal


@pytest.fixture
def site(make_site):
    return make_site("huey+sqlite", app="core.crowd")


def errors(site):
    return [(each.job.rpartition(".")[2], each.error.type) for each in site.parked()]


@pytest.mark.parametrize("name", SET_UPS)
def test_plain_and_async_jobs_run_at_once_and_keep_their_context_apart(make_site, name):
    site, sent = make_site(name, app="core.crowd"), {}
    for n in range(20):
        token = jobs.tenant.set(f"t{n}")
        sent[f"t{n}"] = (crowd.plainly if n % 2 else crowd.on_the_loop).enqueue(f"t{n}").id
        jobs.tenant.reset(token)
    jobs.note.enqueue("one too many")
    site.start("-t", "20", "-q", "default")
    inside = site.wait("in", 20)
    assert (len({each.pid for each in inside}), len({each.loop for each in inside if "loop" in vars(each)})) == (1, 1)
    assert not site.entries("one too many")

    journal.open_gate()
    assert {(each.expected, each.tenant, each.id) for each in site.wait("who", 20)} == {
        (n, n, id) for n, id in sent.items()
    }


def test_one_segfault_among_twenty_parks_that_job_and_counts_nothing_for_the_others(site):
    site.start("-t", "20")
    for n in range(19):
        crowd.neighbour.using(expires=600).enqueue(n)
    site.until(lambda: len(site.marks()) == 19)
    crowd.segfaults.enqueue()

    site.until(lambda: site.parked() and sum(str(mark).endswith("done") for mark in site.marks()) == 19, 100)
    assert errors(site) == [("segfaults", "JobCrashed")]
    assert len(site.entries("segfault")) == 1 + 5
    assert {(each.attempt, each.crashes) for n in range(19) for each in site.entries(n)} == {(1, 0)}
    assert [len(site.entries(n)) for n in range(19)] == [2] * 19


def test_a_thread_stuck_in_recv_is_killed_after_its_neighbour_has_ended_and_before_its_retry(site):
    crowd.neighbour.enqueue("healthy")
    crowd.in_recv.enqueue()
    worker = site.start("-t", "4", "--grace", "0")
    site.until(lambda: "its retry waits" in worker.log)
    jobs.note.using(wait=2.5).enqueue("later")  # by then, a process that did not answer would have been killed
    assert site.wait("later")[0].pid != site.entries("healthy")[0].pid
    assert site.marks().count("recv") == 1

    journal.open_gate()
    site.until(site.parked)
    assert errors(site) == [("in_recv", "JobTimeout")]
    assert [(each.attempt, each.overlaps) for each in site.entries("recv")] == [(1, False), (2, False)]
    assert [site.marks().count(mark) for mark in ("healthy", "healthy done")] == [1, 1]


def test_a_neighbour_that_a_stuck_job_keeps_from_running_is_not_waited_for(site):
    crowd.neighbour.enqueue("frozen")
    site.start("-t", "4", "--grace", "0")
    site.wait("frozen")
    crowd.holds_the_gil.enqueue()
    site.wait("frozen done")
    assert {(each.attempt, each.crashes) for each in site.entries("frozen")} == {(1, 0)}


def test_the_neighbours_of_a_job_that_swallows_its_timeout_finish(site):
    crowd.neighbour.enqueue("spared")
    crowd.swallows.enqueue()
    worker = site.start("-t", "4")
    site.until(lambda: "does not stop" in worker.log)
    jobs.note.enqueue("later")
    assert site.wait("later")[0].pid != site.entries("spared")[0].pid
    assert not site.parked()

    journal.open_gate()
    site.until(site.parked)
    assert errors(site) == [("swallows", "JobTimeout")]
    assert [len(site.entries(mark)) for mark in ("swallows", "spared", "spared done")] == [1, 1, 1]


@pytest.mark.parametrize(("seconds", "runs"), [(1.2, 1), (60, 2)], ids=["for a while", "until the kill"])
def test_a_coroutine_that_blocks_the_loop_does_not_time_its_neighbours_out(site, seconds, runs):
    site.start_idle("-t", "4", "--grace", "0.5")
    unijob.enqueue_all([crowd.awaits.prepare("neighbour"), crowd.blocks.using(timeout=1.5).prepare(seconds)])
    site.wait("neighbour done")
    assert [each.attempt for each in site.entries("neighbour")] == [1] * runs
    assert site.until(lambda: errors(site) == [("blocks", "JobTimeout")] * (runs - 1))


def test_a_timeout_that_rings_as_a_job_ends_reaches_no_other_job(site):
    for n in range(100):
        crowd.races.enqueue(0.006 + n * 0.0001)
        jobs.note.enqueue(n)
    site.drain("-t", "2")
    assert (sorted(site.marks()), site.parked()) == (list(range(100)), [])
    assert len({each.pid for each in site.entries()}) == 1


def test_limits_cancel_steps_and_a_stop_work_on_threads(site):
    worker = site.start("-t", "12")
    cancelled, _ = map(crowd.until_cancelled.enqueue, "ab")
    unijob.enqueue_all(crowd.limited.prepare() for _ in range(6))
    site.wait("leave", 6)
    assert max(accumulate({"enter": 1, "leave": -1}.get(mark, 0) for mark in site.marks())) <= 2

    site.wait("a"), site.wait("b")
    unijob.cancel(cancelled.id)
    site.wait("a cancelled")
    jobs.imports.enqueue(3, pause_at=1)
    assert site.wait(1)[0].pid == site.entries("a")[0].pid
    journal.open_gate("never")
    worker.stop()
    site.drain("-t", "2")
    assert site.marks()[-5:] == ["a cancelled", 0, 1, 2, "imported"]


def test_processes_retire_after_max_jobs_wait_for_their_jobs_and_are_bounded(site):
    worker = site.start("-t", "10", "--max-jobs", "1", "--grace", "0", TEST_PRELOAD="core.impatient")
    for n in range(4):
        crowd.neighbour.enqueue(n)
        site.wait(n)
    assert worker.log.count("--max-jobs") == 4
    jobs.note.enqueue("waits")
    site.until(lambda: "All job processes are retiring" in worker.log)
    assert (site.counts().running, site.counts().ready) == (4, 1)
    assert len(psutil.Process(worker.process.pid).children()) == len({site.entries(n)[0].pid for n in range(4)}) == 4

    journal.open_gate()
    site.wait("waits")
    site.until(lambda: len(psutil.Process(worker.process.pid).children()) == 1)
    assert [len(site.entries(n)) for n in range(4)] == [1] * 4


def test_no_process_runs_more_than_max_jobs(site):
    unijob.enqueue_all(map(jobs.note.prepare, range(5)))
    site.drain("-t", "20", "--max-jobs", "2")
    assert sorted(Counter(each.pid for each in site.entries()).values()) == [1, 2, 2]


def test_a_process_is_replaced_once_it_is_above_max_memory(site):
    unijob.enqueue_all(map(crowd.grows.prepare, [0, 300, 0]))
    site.drain("--max-memory", "250MB")
    first, second, third = (each.pid for each in site.entries())
    assert first == second != third


def test_a_memory_limit_below_the_applications_size_is_named_and_jobs_still_run(site):
    unijob.enqueue_all(map(crowd.grows.prepare, [0, 0]))
    assert "above --max-memory. So each is replaced" in site.drain("--max-memory", "1 mib").log
    assert len({each.pid for each in site.entries()}) == 2
    assert "such as 500MB" in site.command("worker", "--max-memory", "500", code=2).stderr


def test_reload_outlasts_a_broken_edit_and_runs_the_new_code(site):
    source = (
        "from unijob_contract import jobs, journal\njobs.note.around_perform(lambda run: (yield journal.write({!r})))"
    )
    (file := site.folder / "edited.py").write_text(source.format("first"))
    worker = site.start("--reload", "-A", "edited,unijob_contract.configured", PYTHONDONTWRITEBYTECODE="1")
    jobs.note.enqueue("a")
    site.wait("first")
    file.write_text("broken(")
    site.until(lambda: "SyntaxError" in worker.log)
    file.write_text(source.format("second"))
    jobs.note.enqueue("b")
    site.wait("b")
    children = psutil.Process(worker.process.pid).children(recursive=True)
    worker.stop()
    assert site.marks() == ["first", "a", "second", "b"]
    site.until(lambda: not any(each.is_running() and each.status() != "zombie" for each in children))


DJANGO = """
import asyncio, django, django.conf, unijob
from asgiref.sync import sync_to_async
from unijob_contract import journal
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "app.db"}
django.conf.settings.configure(
    INSTALLED_APPS=["unijob.contrib.django"], DATABASES={"default": database}, UNIJOB={"outbox": False}
)
django.setup()
from django.db import connection

@unijob.job(name="plain")
def plain():
    connection.ensure_connection()
    journal.write("connected", connection=id(connection.connection))
    journal.pass_gate()

@unijob.job(name="async")
async def on_the_loop():
    await sync_to_async(plain)()
"""


def test_each_job_has_a_django_connection_of_its_own(site):
    (site.folder / "shop.py").write_text(DJANGO)
    sending = "import shop, unijob_contract.configured\nfor job in [shop.plain, shop.on_the_loop] * 2: job.enqueue()"
    assert site.launch([sys.executable, "-c", sending]).wait() == 0
    site.start("-t", "4", "-A", "shop,unijob_contract.configured")
    assert len({each.connection for each in site.wait("connected", 4)}) == 4
