"""The bridge's rules, with Huey's own code for messages and runs, on the test's queue."""

import time
from datetime import UTC, datetime, timedelta

import huey
import pytest
from huey.exceptions import TaskException

import unijob
import unijob_huey
from bridge import huey_shop
from unijob._admin import schedules
from unijob._config import registry
from unijob._config.settings import settings
from unijob._features.schedules.declaring import declared
from unijob._features.schedules.scheduler import Scheduler, send_tick
from unijob_contract import journal

chords = pytest.mark.skipif(not huey_shop.HAS_CHORDS, reason="needs Huey 3")


@pytest.fixture
def make(job_queue, own_hooks, tmp_path):
    return lambda **options: huey_shop.make(str(tmp_path / "huey.db"), **options)


@pytest.fixture
def shop(make):
    return make()


@pytest.fixture
def move_to(monkeypatch):
    def move(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()

    yield move
    monkeypatch.undo()
    time.tzset()


def signals_of(result):
    heard = [entry.mark for entry in journal.read() if getattr(entry, "id", None) == result.id]
    return [mark.removeprefix("signal ") for mark in heard if mark != "signal enqueued"]


def test_a_task_is_a_job_with_its_name_and_id_and_its_pipeline_goes_on(shop, job_queue):
    first, second = shop.huey.enqueue(shop.add.s(1, 2).then(shop.add, 4))
    [waiting] = job_queue.enqueued()
    assert (waiting.job, waiting.id, waiting.queue) == ("bridge.huey_shop.add", first.id, "default")
    assert job_queue.arguments(waiting) == {"x": 1, "y": 2}
    assert shop.huey.pending_count() == 0

    job_queue.drain()
    assert second() == 7
    assert signals_of(first) == ["executing", "complete"]
    assert "startup" not in journal.marks()


def test_a_task_without_retries_left_is_parked_and_starts_anew_when_retried(shop, job_queue, seen):
    result = shop.flaky(5, retries=3)
    job_queue.drain(advance=10, raise_errors=False)
    assert [name for name in seen if name != "started"] == ["enqueued", "retried", "retried", "retried", "parked"]
    assert shop.huey.scheduled_count() == 0
    with pytest.raises(TaskException, match="ConnectionError"):
        result(preserve=True)

    settings().adapter.send([settings().adapter.parked.pop().revived()])
    job_queue.drain(advance=10)
    assert [entry.left for entry in journal.read() if entry.mark == "flaky"] == [3, 2, 1, 0, 3, 2]
    assert shop.huey.result(result.id) == "at last"


def test_a_task_that_declines_to_run_is_not_parked(shop, job_queue):
    unwanted, revoked, restored = shop.note("unwanted"), shop.note("revoked"), shop.note("restored")
    revoked.revoke()
    restored.revoke()
    restored.restore()
    expired = shop.note("expired", expires=0.001)
    with shop.huey.lock_task("one"):
        locked = shop.locked()
        time.sleep(0.002)
        job_queue.drain()

    assert [mark for mark in journal.marks() if not mark.startswith("signal")] == ["restored"]
    ends = [signals_of(each)[-1] for each in (unwanted, revoked, expired, locked)]
    assert ends == ["canceled", "revoked", "expired", "locked"]
    assert job_queue.parked == []


@pytest.mark.parametrize("utc", [True, False])
def test_an_eta_and_an_expiry_are_the_same_moments_in_any_zones(make, job_queue, move_to, utc):
    shop = make(utc=utc)
    move_to("America/Los_Angeles")
    eta = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
    result = shop.note.schedule(("on time",), eta=eta, expires=60)
    [waiting] = job_queue.enqueued()
    assert (waiting.run_at, waiting.expires_at) == (eta, eta + timedelta(seconds=60))

    move_to("Asia/Tokyo")
    assert job_queue.drain(advance=3500) == 0
    assert job_queue.drain(advance=101) == 1
    assert signals_of(result) == ["scheduled", "executing", "complete"]


def test_priorities_keep_their_order_and_check_names_those_that_meet(shop, job_queue):
    for priority in [-100, -1, None, 1, 5, 10, 50, 100]:
        shop.note(str(priority), priority=priority)
    assert [each.priority for each in job_queue.enqueued()] == [9, 6, 5, 4, 3, 2, 1, 0]

    shop.add.task_class.default_priority, shop.note.task_class.default_priority = 2, 3
    stays, meet = registry.bridge_named("huey").bridge.notes()
    assert "stay in its SqliteStorage" in stays
    assert meet.startswith("bridge.huey_shop.add, bridge.huey_shop.note: Their different priorities all become 3.")


@chords
def test_a_chord_waits_for_a_retry_and_a_member_that_it_has_counted_is_not_sent_again(shop, job_queue):
    waited = shop.huey.enqueue(huey.chord([shop.add.s(1, 2), shop.flaky.s(1)], shop.note.s()))
    job_queue.drain(advance=10)
    assert waited() == [3, "at last"]

    failed = shop.huey.enqueue(huey.chord([shop.add.s(1, "x"), shop.add.s(1, 1, expires=0.001)], shop.note.s()))
    time.sleep(0.002)
    job_queue.drain(raise_errors=False)
    error, skipped = failed()
    assert "TypeError" in error.metadata["error"]
    assert repr(skipped) == "SKIPPED"
    [parked] = settings().adapter.parked
    assert "its chord has counted it" in parked.revived().no_retry


def test_a_task_waits_while_hueys_storage_is_down(shop, job_queue, monkeypatch):
    result = shop.add(1, 2)
    with monkeypatch.context() as broken:
        broken.setattr(shop.huey, "is_revoked", lambda *args: 1 / 0)
        assert job_queue.drain() == 1
    assert job_queue.parked == []

    job_queue.drain(advance=60)
    assert result() == 3


def test_immediate_mode_is_untouched(shop, job_queue):
    shop.huey.immediate = True
    assert shop.add(1, 2)() == 3
    shop.add.schedule((1, 2), delay=60)
    assert shop.huey.scheduled_count() == 1
    job_queue.assert_none_enqueued()

    shop.huey.immediate = False
    unijob_huey.bridge(shop.huey)  # as when Django's settings change
    shop.add(1, 2)
    assert len(job_queue.enqueued()) == 1


def test_a_job_that_takes_a_tasks_name_takes_its_messages(shop, job_queue):
    _, last = shop.huey.enqueue(shop.add.s(2, 3).then(shop.note))
    shop.add.unregister()

    @unijob.job(name="bridge.huey_shop.add")
    def multiply(x: int, y: int) -> int:
        return x * y

    job_queue.drain()
    assert last() == 6


def test_a_periodic_task_is_a_schedule_that_its_own_test_has_a_say_in(make, job_queue):
    shop = make(periodic=True)
    registry.load_for_workers()
    unlucky = declared()["bridge.huey_shop.unlucky"]
    assert str(unlucky.timetable) == "30 2 13 * * (UTC)"
    assert shop.huey.read_periodic(datetime(2026, 11, 13, 2, 30)) == []  # as an old consumer asks

    assert send_tick(unlucky, datetime(2026, 10, 13, 2, 30, tzinfo=UTC).timestamp()) is None
    assert send_tick(unlucky, datetime(2026, 11, 13, 2, 30, tzinfo=UTC).timestamp()).job == unlucky.job
    assert schedules.run_now(unlucky.name)
    job_queue.drain()
    assert journal.marks().count("unlucky") == 2


def test_several_schedulers_send_each_tick_once(make, job_queue):
    make(periodic=True)
    registry.load_for_workers()
    schedulers = [Scheduler(), Scheduler()]
    for _ in range(4):
        for scheduler in schedulers:
            scheduler.look()
        job_queue.drain(advance=60)

    ids = [entry.id for entry in journal.read() if entry.mark == "always"]
    assert len(ids) == len(set(ids)) == 3


def test_bridge_takes_only_a_huey():
    with pytest.raises(unijob.ConfigurationError, match="takes a Huey, and was given a str"):
        unijob_huey.bridge("shop.huey")
