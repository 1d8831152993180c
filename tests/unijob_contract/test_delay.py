import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import unijob
from unijob_contract import jobs


@pytest.fixture
def producer_in_tokyo(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        yield
    time.tzset()


def lateness(site, sent, mark):
    [run] = site.wait(mark)
    return run.at - sent.run_at.timestamp()


def test_a_delay_is_never_early_and_at_most_2_s_late_in_any_zones(waiting, producer_in_tokyo):
    waiting.start_idle(TZ="America/Los_Angeles")
    in_kathmandu = datetime.now(ZoneInfo("Asia/Kathmandu")) + timedelta(seconds=2.7)
    sent = {
        "far": jobs.note.using(wait_until=in_kathmandu).enqueue("far"),
        "near": jobs.note.using(wait=timedelta(seconds=1.3)).enqueue("near"),
        "fraction": jobs.note.using(wait=0.4).enqueue("fraction"),
    }

    assert sent["far"].run_at == in_kathmandu
    assert sent["near"].run_at - sent["near"].enqueued_at == timedelta(seconds=1.3)
    for mark, envelope in sent.items():
        assert 0 <= lateness(waiting, envelope, mark) <= waiting.lateness, mark


def test_5000_distant_jobs_stay_on_the_broker_and_hold_up_nothing(remote):
    remote.needs("delay", "priority", "queue")
    worker = remote.start_idle("-v")
    unijob.enqueue_all(jobs.mail.using(wait=timedelta(days=30)).prepare("distant") for _ in range(5000))
    near = jobs.mail.using(wait=1).enqueue("near")

    assert 0 <= lateness(remote, near, "near") <= 2
    worker.stop()
    assert remote.entries("distant") == []
    assert worker.log.count("unijob_contract.jobs.mail") < 10  # it never received them
    assert remote.counts("mail").ready == 0
    remote.expect_delayed(5000, "mail")


def test_delayed_jobs_keep_their_priority_and_run_once_under_several_workers(remote):
    remote.needs("delay", "priority")
    for level in (7, 3, 9, 0):
        jobs.note.using(wait=0.5, priority=level).enqueue(level)
    remote.until(lambda: remote.counts().ready == 4)
    remote.drain()
    assert remote.marks() == [0, 3, 7, 9]

    workers = [remote.start_idle() for _ in range(3)]
    unijob.enqueue_all(jobs.note.using(wait=1 + number / 300).prepare("due") for number in range(300))
    remote.wait("due", 300)
    for worker in workers:
        worker.stop()
    assert (len(remote.entries("due")), remote.counts().ready) == (300, 0)


def test_a_time_in_the_past_means_now(site):
    jobs.note.using(wait_until=datetime(2001, 1, 1, tzinfo=ZoneInfo("UTC"))).enqueue("past")
    site.start()
    assert site.wait("past")


def test_a_message_that_arrives_early_waits_for_the_rest(remote, monkeypatch):
    remote.needs("delay")
    remote.start_idle()
    envelope = jobs.note.using(wait=1.5).prepare("early").envelope()
    with monkeypatch.context() as patch:  # a producer whose clock is ahead
        patch.setattr(time, "time", lambda now=time.time: now() + 60)
        remote.adapter.send([envelope])
    assert 0 <= lateness(remote, envelope, "early") <= 2
