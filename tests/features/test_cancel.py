import asyncio
import random
import time

import pytest

import unijob
from features import jobs
from features.conftest import HOSTS, URLS
from unijob._admin.cancel import cancel_all
from unijob_contract import journal
from unijob_contract.jobs import fails, note


@pytest.mark.parametrize("name", [*URLS, *HOSTS, "thread"])
def test_a_waiting_job_does_not_start_and_a_running_one_is_stopped(featured, name):
    site = featured(name)
    running = [jobs.runaway.enqueue("cpu" if "dramatiq" in name or "huey" in name or name == "thread" else "socket")]
    unijob.cancel(note.using(wait=0.5).enqueue("cancelled").id)  # no worker is up
    site.start()
    for count, then in enumerate([jobs.runaway_async, None], 1):
        site.wait("began", count)
        unijob.cancel(running[-1].id)
        assert unijob.result(running[-1].id).wait(20).state == "cancelled"
        running += [then.enqueue()] if then else []
    note.using(wait=0.5).enqueue("next")

    site.wait("next")
    assert (site.marks(), site.parked()) == (["began", "told", "began", "told", "next"], [])


@pytest.mark.parametrize("name", ["huey+sqlite", "attached-celery+redis"])
def test_a_job_that_swallows_it_succeeds_by_returning_or_is_killed_once(featured, name):
    site = featured(name)
    if "celery" in name:
        site.tuning = {"conf": {"worker_lost_wait": 0.1}}
        site.configure()
    site.start()
    for count, (returns, state) in enumerate([(True, "succeeded"), (False, "cancelled")], 1):
        sent = jobs.swallows.enqueue(returns)
        site.wait("began", count)
        unijob.cancel(sent.id)
        assert unijob.result(sent.id).wait(30).state == state
    note.enqueue("next")
    site.wait("next")
    assert (site.marks(), site.parked()) == (["began", "began", "next"], [])


def test_a_gevent_pool_stops_only_that_job(make_site):
    site = make_site("attached-celery+redis", tuning={"flags": ["-P", "gevent", "-c", "4"]}, app="features.jobs")
    doomed, spared = jobs.runaway.enqueue("sleep"), jobs.brief.enqueue("spared", 3)
    site.start()
    site.wait("began")
    unijob.cancel(doomed.id)
    assert [unijob.result(each.id).wait(20).state for each in (doomed, spared)] == ["cancelled", "succeeded"]


@pytest.mark.parametrize("name", ["thread", "huey+sqlite"])
def test_racing_the_start_and_the_finish_never_touches_the_next_job(featured, name):
    site, chance, spared = featured(name), random.Random(1), []
    site.start_idle()
    longest = 0.01 if name == "thread" else 1.5  # a worker hears of it within a second
    for n in range(150 if name == "thread" else 6):
        doomed = jobs.brief.enqueue(n, chance.uniform(0, longest))
        spared.append(jobs.brief.enqueue("spared", longest / 5))
        time.sleep(chance.uniform(0, longest / 3))
        unijob.cancel(doomed.id)
        assert unijob.result(doomed.id).wait(20).state in ("succeeded", "cancelled")
        assert unijob.result(spared[-1].id).wait(20).state == "succeeded"
    assert len(site.entries("spared")) == len(spared)


def test_it_holds_for_weeks_during_a_retrys_wait_and_between_steps(job_queue, seen):
    sent = [
        note.using(wait=30 * 86_400).enqueue("delayed"),
        jobs.retried.enqueue("failed once"),
        jobs.in_steps.enqueue(),
    ]
    job_queue.interrupt(jobs.in_steps, after="fetch")
    job_queue.drain()
    for each in sent:
        asyncio.run(unijob.acancel(each.id))
    job_queue.drain(advance=31 * 86_400)
    assert (journal.marks(), seen.count("cancelled"), job_queue.enqueued()) == (["failed once", "fetch"], 3, [])


def test_a_blocked_job_is_cancelled_and_passes_its_slot_on(featured):
    site = featured("rq+redis")
    jobs.limited.enqueue("first", gated=True)
    site.start("-c", "2")
    site.wait("first")
    doomed, _ = jobs.limited.enqueue("cancelled"), jobs.limited.enqueue("last")
    site.until(lambda: site.store.count_entries() == 2)
    unijob.cancel(doomed.id)
    note.using(wait=2).enqueue("heard")
    site.wait("heard")
    journal.open_gate()

    site.wait("last", seconds=12)  # sooner than a slot that is kept for nobody runs out
    assert site.marks() == ["first", "heard", "last"]


def test_it_outlasts_a_worker_that_is_killed_after_the_request(hasty, featured):
    site = featured("huey+sqlite")
    sent = jobs.runaway.enqueue("sleep")
    doomed = site.start()
    site.wait("began")
    doomed.kill()
    unijob.cancel(sent.id)
    site.start()
    assert (unijob.result(sent.id).wait(30).state, site.marks()) == ("cancelled", ["began"])


def test_the_command_takes_ids_and_a_glob_and_discards_parked_jobs(featured):
    site = featured("huey+sqlite")
    parked = fails.enqueue("parked")
    site.drain()
    waiting = jobs.brief.enqueue("by id", 0)
    note.enqueue("so far")
    said = site.command("cancel", parked.id, waiting.id, waiting.id[:8], "--job", "*.note").stdout.splitlines()
    assert ["if a job has that id" in line for line in said] == [False, False, True, False]
    assert (unijob.result(waiting.id).state, site.parked()) == ("cancelled", [])
    note.enqueue("afterwards")
    site.drain()
    assert site.marks() == ["parked", "afterwards"]


def test_a_move_leaves_a_job_that_only_its_own_store_knows_to_be_cancelled(featured):
    site = featured("huey+sqlite")
    unijob.cancel(note.enqueue("cancelled").id)
    note.enqueue("moves")
    report = site.report("migrate", "--from", "default", "--to", f"huey+sqlite:///{site.folder}/new.db")
    assert ["cancelled" in row["reason"] for row in report["left"]] == [True]


def test_an_inline_job_can_be_cancelled_and_without_a_store_none_can(make_site, own_hooks):
    @unijob.job
    def gives_up():
        unijob.cancel(unijob.current().id)
        journal.write("went on")

    unijob.configure("inline://")
    gives_up.enqueue()
    assert journal.marks() == []
    with pytest.raises(unijob.InvalidArguments, match=r"sent\.id"):
        unijob.cancel(note.enqueue("an envelope"))
    unijob.configure("celery+amqp://localhost")
    with pytest.raises(unijob.ConfigurationError, match="needs a store"):
        unijob.cancel("0" * 32)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_cancelled_job_leaves_its_place_to_a_new_one_under_a_limit_that_discards(job_queue, own_hooks, by_name):
    remind = unijob.job(lambda mark: journal.write(str(mark)), name="remind", limit=unijob.Limit(on_conflict="discard"))
    sent = remind.using(wait=3600).enqueue("old")
    cancel_all([], "rem*") if by_name else unijob.cancel(sent.id)
    remind.using(wait=60).enqueue("new")
    assert remind.enqueue("one too many") is None
    job_queue.drain(advance=4000)
    assert journal.marks() == ["new"]
