"""A job whose run a stock worker's death or kill cuts off has begun, and does not come back for ever."""

import time

import pytest

from support import cut_off
from unijob_contract import journal


def keep_up(site, command, done):
    """Start the worker again whenever it dies, as a supervisor would."""
    worker = site.launch(command)

    def supervise():
        nonlocal worker
        if worker.process.poll() is not None:
            worker = site.launch(command)
        return done()

    return site.until(supervise, 100)


def one_process(site, threads):
    quick = ["-P", "threads", "--without-mingle", "--without-gossip"] if site.backend == "celery" else []
    return [*site.host.command(["default"], threads), *quick]


SOON_BACK = {"options": {"heartbeat_timeout": 500, "maintenance_chance": 1_000_000}}


@pytest.mark.parametrize(
    ("name", "tuning"), [("dramatiq+amqp", {}), ("celery+amqp", {}), ("dramatiq+redis", SOON_BACK)]
)
def test_a_job_that_kills_its_worker_is_parked_and_its_neighbour_is_not(make_site, name, tuning):
    site = make_site(f"attached-{name}", tuning=tuning, app="support.cut_off")
    site.configure(store=f"sqlite:///{site.folder}/store.db")
    bad, good = (job.prepare().envelope().replace(crashes=2) for job in (cut_off.kills, cut_off.neighbour))
    site.adapter.send([bad, good])  # each has three of its five starts left

    keep_up(site, one_process(site, 2), lambda: site.parked() and "neighbour" in site.marks())
    [parked] = site.parked()
    assert (parked.id, parked.error.type) == (bad.id, "JobCrashed")
    # Redis does not say whether a message has been delivered before, so its first run may go uncounted.
    assert len(site.entries("kills")) in ((3, 4) if "redis" in name else (3,))


@pytest.mark.parametrize(("name", "store"), [("celery+amqp", False), ("dramatiq+amqp", True)])
def test_a_job_does_not_expire_once_its_worker_was_killed_under_it(make_site, name, store):
    site = make_site(f"attached-{name}", app="support.cut_off")
    if store:
        site.configure(store=f"sqlite:///{site.folder}/store.db")
    worker = site.start_idle("default")
    sent = cut_off.waits.using(expires=1.5).enqueue()
    site.wait("begun")
    worker.kill()
    journal.open_gate()
    site.until(lambda: time.time() > sent.expires_at.timestamp())

    site.start("default")
    assert site.wait("ended")


def test_the_retry_after_a_timeouts_kill_does_not_expire(make_site):
    site = make_site("attached-celery+redis", tuning={"conf": {"worker_lost_wait": 0.1}}, app="support.cut_off")
    site.start_idle("default")
    cut_off.stuck_at_first.using(expires=1.5).enqueue()  # it is killed two seconds after its timeout
    assert [run.attempt for run in site.wait("stuck", 2)] == [1, 2]
