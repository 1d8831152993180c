import os
import signal

import pytest

from unijob.adapter import MAX_CRASHES
from unijob_contract import jobs

LEASED = [("sqlite", "LeasedSqliteHuey"), ("redis", "LeasedRedisHuey"), ("redis", "LeasedPriorityRedisHuey")]


@pytest.mark.parametrize("name", ["attached-celery+redis", "attached-rq+redis"])
def test_a_job_in_a_pools_child_outlives_a_signal_to_every_process(make_site, name):
    site = make_site(name)
    jobs.until_stopping.enqueue()
    worker = site.start()
    [run] = site.wait("waiting")
    for pid in (run.pid, worker.process.pid):
        os.kill(pid, signal.SIGTERM)

    assert worker.wait() == 0
    assert (site.marks(), site.parked()) == (["waiting", "stopping"], [])


@pytest.mark.newest
def test_a_huey_worker_that_a_signal_cuts_off_takes_no_job_on_its_way_out(make_site):
    site = make_site("attached-huey+sqlite", tuning={"flags": ["-k", "process"]})
    jobs.held.enqueue("held")
    worker = site.start()
    for pid in (site.wait("held")[0].pid, worker.process.pid):
        os.kill(pid, signal.SIGTERM)
    worker.wait()

    assert site.marks() == ["held"]
    assert site.counts().ready or site.counts().running


def test_hueys_copy_of_a_running_job_stays_if_a_signal_cuts_off_the_storing_of_its_outcome(make_site):
    site = make_site("attached-huey+sqlite")
    payload = jobs.note.prepare("kept").envelope().dumps()
    with pytest.raises(KeyboardInterrupt), site.adapter.behind.holding.running(payload, "default"):
        raise KeyboardInterrupt
    assert site.counts().running == 1


@pytest.mark.newest
@pytest.mark.parametrize(("broker", "leased"), LEASED)
def test_check_names_a_leased_huey_and_that_survives_a_kill(hasty, make_site, broker, leased):
    def risks(site):
        return " ".join(site.report("check", code=1)["risks"])

    stock = make_site(f"attached-huey+{broker}", tuning={"class": leased.removeprefix("Leased")})
    assert f"Use unijob_huey.{leased}." in risks(stock)
    jobs.held.using(wait=0.5).enqueue("held")  # what the stock class has stored stays readable
    stock.adapter.send([jobs.held.prepare("poison").envelope().replace(crashes=MAX_CRASHES - 1)])

    site = make_site(f"attached-huey+{broker}", tuning={"class": leased, "flags": ["-w", "2"]})
    assert "deletes a task" not in risks(site)
    doomed = site.start()
    site.wait("poison")
    site.wait("held")
    doomed.kill()
    site.start()

    site.wait("held", 2, seconds=30)
    assert site.until(site.parked)[0].error.type == "JobCrashed"
    assert len(site.entries("poison")) == 1
