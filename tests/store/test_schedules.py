import json
import sys
import time
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

import unijob
from moving.looking import waiting
from unijob import _clock
from unijob._features.schedules import scheduler
from unijob._features.schedules.scheduler import Scheduler
from unijob._runtime import runtime
from unijob_contract import jobs


@pytest.fixture
def set_clock(monkeypatch):
    def to(moment):
        monkeypatch.setattr(_clock, "now", lambda: moment)

    return to


def ticks(site):
    return [each.enqueued_at for each in waiting(site.adapter)]


def test_each_tick_is_enqueued_once_by_workers_and_schedulers_together(stored):
    workers = [stored.start(EVERY="0.5") for _ in range(2)]
    workers.append(stored.launch([sys.executable, "-m", "unijob", "scheduler"], EVERY="0.5"))
    stored.until(lambda: all("ready on" in worker.log for worker in workers))
    stored.wait("tick", len(stored.entries()) + 6)
    for worker in workers:
        worker.stop()

    assert len({run.id for run in stored.entries()}) == len(stored.entries())
    [listed] = json.loads(stored.command("schedules", "--json", EVERY="0.5").stdout)
    assert (listed["name"], listed["when"], listed["last"] < listed["next"]) == ("often", "every 0.5 s", True)


def test_a_new_schedule_skips_the_past_and_downtime_leaves_one_tick(stored, set_clock):
    start = datetime.now(UTC).replace(minute=10, second=0, microsecond=0)
    unijob.schedule("hourly", jobs.note.prepare("tick"), cron="0 * * * *")
    for hours in (0, 0.5, 1, 1.1, 500, 500.1):
        set_clock(start + timedelta(hours=hours))
        Scheduler().look()
        Scheduler().look()
    assert ticks(stored) == [start + timedelta(hours=hours) for hours in (1, 500)]


def test_a_crash_between_claiming_and_sending_loses_no_tick(stored, set_clock, monkeypatch):
    start = datetime.now(UTC).replace(minute=59, second=59, microsecond=0)
    unijob.schedule("hourly", jobs.note.prepare("tick"), every=3600)
    set_clock(start)
    Scheduler().look()
    set_clock(start + timedelta(seconds=2))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(scheduler, "enqueue", sys.exit)
        Scheduler().look()

    survivor = Scheduler()
    for seconds in (3, 20, 21):
        set_clock(start + timedelta(seconds=seconds))
        survivor.look()
    assert ticks(stored) == [start + timedelta(seconds=20)]


@pytest.mark.parametrize("day", [datetime(2027, 3, 27, 12, tzinfo=UTC), datetime(2027, 10, 30, 12, tzinfo=UTC)])
@pytest.mark.parametrize(("cron", "runs"), [("30 2 * * *", 1), ("30 * * * *", 24)])
def test_clock_changes(job_queue, set_clock, day, cron, runs):
    unijob.schedule("berlin", jobs.note.prepare("tick"), cron=cron, timezone="Europe/Berlin")
    for minutes in range(0, 24 * 60 + 1, 10):
        set_clock(day + timedelta(minutes=minutes))
        Scheduler().look()
    sent = [each.enqueued_at for each in job_queue.enqueued()]
    assert len(sent) == runs
    assert {b - a for a, b in pairwise(sent)} <= {timedelta(hours=1)}


def test_overrides_from_after_the_declaration_apply(make_site, set_clock):
    site, start = make_site("huey+sqlite"), datetime.now(UTC)
    unijob.schedule("often", jobs.note.prepare("tick"), every=20)
    site.configure(overrides={"*.note": {"queue": "spare"}})
    for seconds in (0, 20):
        set_clock(start + timedelta(seconds=seconds))
        Scheduler().look()
    assert [each.queue for each in waiting(site.adapter)] == ["spare"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "0 0 31 2 *"}, "Bad day"),
        ({"cron": "@daily"}, "five fields"),
        ({"cron": "* * * * *", "timezone": "Europe/Berln"}, "Did you mean 'Europe/Berlin'"),
        ({"every": 20, "timezone": "UTC"}, "no time zone"),
        ({"every": 0}, "too short"),
        ({"every": 1, "cron": "* * * * *"}, "either"),
        ({}, "either"),
    ],
)
def test_a_bad_schedule_fails_where_it_is_declared(given, message):
    with pytest.raises(unijob.InvalidOption, match=message):
        unijob.schedule("bad", jobs.note.prepare(1), **given)


def test_a_scheduler_whose_clock_is_a_day_fast_silences_no_other(stored, set_clock, caplog):
    start = datetime.now(UTC).replace(minute=10, second=0, microsecond=0)
    unijob.schedule("hourly", jobs.note.prepare("tick"), cron="0 * * * *")
    right, fast = Scheduler(), Scheduler()
    for which, hours in ((right, 0), (fast, 24), (right, 1), (right, 2)):
        set_clock(start + timedelta(hours=hours))
        which.look()
    assert ticks(stored)[-2:] == [start + timedelta(hours=hours) for hours in (1, 2)]
    assert "by a clock" in caplog.text


def test_a_schedule_goes_by_the_clock_of_the_stores_server(stored, monkeypatch):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 86_400)
    monkeypatch.setattr(runtime[_clock.Clock], "ahead", timedelta(days=1))
    stored.store.read("anything")
    assert round((stored.store.now() - real()) / 3600) == (0 if stored.store_server else 24)


def test_two_hosts_on_one_redis_keep_their_own_ticks_and_the_record_that_they_shared(make_site, set_clock):
    def host(prefix):
        options = {"broker_transport_options": {"global_keyprefix": prefix}}
        return make_site("attached-celery+redis", tuning={"conf": options})

    start = datetime.now(UTC).replace(minute=10, second=0, microsecond=0)
    unijob.schedule("nightly", jobs.note.prepare("tick"), cron="0 * * * *")
    host("")  # its record is where 0.2.0 kept everyone's
    set_clock(start)
    Scheduler().look()
    set_clock(start + timedelta(hours=1))
    for prefix in ("a:", "b:"):
        site = host(prefix)
        site.adapter.send([jobs.mail.prepare("earlier").envelope()])  # a new host would get a store of its own
        Scheduler().look()
        assert len(ticks(site)) == 1


def test_a_schedule_does_without_a_required_carried_value(job_queue, set_clock, own_hooks):
    unijob.carry(ContextVar("account"), required=True)
    unijob.schedule("often", prepared := jobs.note.prepare("tick"), every=20)
    for seconds in (0, 20):
        set_clock(datetime.now(UTC) + timedelta(seconds=seconds))
        Scheduler().look()
    job_queue.assert_enqueued(jobs.note, "tick")
    with pytest.raises(unijob.MissingContext):
        unijob.enqueue_all([prepared])
