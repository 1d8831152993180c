import sys
from datetime import UTC, datetime, timedelta

import pytest

import unijob
from features import jobs
from unijob._config.settings import settings
from unijob.adapter import JobFailed, deliver, report_death
from unijob_contract import journal
from unijob_contract.jobs import fails, note


def test_a_job_that_has_not_begun_in_time_is_discarded_with_its_reason(job_queue, own_hooks):
    events = []
    unijob.subscribe(events.append)
    note.using(wait=100, expires=50).enqueue("in time")
    note.using(expires=50).enqueue("late")
    note.using(expires=datetime.now(UTC) + timedelta(seconds=60)).enqueue("also late")
    job_queue.assert_enqueued(note.using(expires=50), "in time")
    job_queue.drain(only=[fails], advance=120)
    job_queue.drain()

    assert journal.marks() == ["in time"]
    assert [event.error.type for event in events if event.name == "discarded"] == ["JobExpired"] * 2


def test_a_job_that_has_begun_no_longer_expires(job_queue):
    jobs.retried.using(expires=10).enqueue("run")
    job_queue.drain(advance=100)
    assert journal.marks() == ["run", "run"]


def test_a_job_whose_run_has_crashed_does_not_expire(job_queue):
    crashed = note.using(expires=10).prepare("crashed").envelope().replace(crashes=1)
    job_queue.drain(advance=100)
    deliver(settings().adapter, crashed.dumps(), "default")
    assert journal.marks() == ["crashed"]


@pytest.mark.parametrize("timed_out", [True, False])
def test_the_run_after_a_kill_does_not_expire(job_queue, timed_out):
    killed = jobs.retried.using(expires=10).prepare("run").envelope()
    with pytest.raises(JobFailed):
        report_death(settings().adapter, killed.dumps(), "default", timed_out=timed_out)
    assert [(each.id, each.expires_at) for each in job_queue.enqueued()] == [(killed.id, None)]


@pytest.mark.parametrize(
    "using", [{"expires": 0}, {"expires": datetime(2030, 1, 1)}, {"wait": 60, "expires": datetime.now(UTC)}]
)
def test_an_expiry_that_cannot_be_meant_is_refused(job_queue, using):
    with pytest.raises(unijob.InvalidOption, match="expire"):
        note.using(**using).enqueue("refused")


def test_it_needs_no_store(make_site):
    site = make_site("attached-celery+amqp")
    note.using(expires=datetime.now(UTC)).enqueue("expired")
    note.using(expires=600).enqueue("in time")
    worker = site.start()
    site.wait("in time")
    assert (site.marks(), "JobExpired" in worker.log) == (["in time"], True)


def test_the_released_worker_parks_what_it_would_run_wrongly_and_this_one_runs_it(make_site, released):
    site = make_site("huey+sqlite")
    note.using(expires=600).enqueue("expires")
    unijob.chain(note.prepare("first"), note.prepare("second")).enqueue()
    note.enqueue("plain")
    assert site.launch([sys.executable, "-m", "unijob", "worker", "--burst"], **released).wait() == 0
    assert (site.marks(), len(site.parked())) == (["plain"], 2)

    site.report("failed", "retry", "--all")
    site.drain()
    assert sorted(site.marks()) == ["expires", "first", "plain", "second"]
