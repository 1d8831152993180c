import signal
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import accumulate
from zoneinfo import ZoneInfo

import pytest

import unijob
from conftest import ATTACHED, ONE_FOR_EACH_BROKER
from store import jobs
from unijob import _clock
from unijob._runtime import runtime
from unijob._timings import timings
from unijob.testing import JobQueue
from unijob_contract import jobs as plain
from unijob_contract import journal


def peak(site, *marks):
    steps = [-1 if each.endswith(" done") else 1 for each in site.marks() if each.removesuffix(" done") in marks]
    return max(accumulate(steps))


@pytest.mark.parametrize("name", [*ONE_FOR_EACH_BROKER, *ATTACHED, "thread"])
def test_a_limit_holds_across_workers_on_every_backend(make_site, name):
    site = make_site(name, app="store.jobs")
    if name.endswith("amqp"):
        site.configure(store=f"sqlite:///{site.folder}/store.db")
    jobs.alone.enqueue("first", None)
    for _ in range(3):
        jobs.alone.enqueue("a", 0.05)
        jobs.sibling.enqueue("a", 0.05)
    jobs.alone.enqueue("other key", account="b")
    site.start()
    site.wait("first")
    site.start()
    if not site.fetches_ahead:
        site.wait("other key done")
    journal.open_gate()

    site.wait("a done", 6)
    assert (peak(site, "first", "a"), {run.attempt for run in site.entries()}) == (1, {1})


def test_a_thousand_on_one_key_hold_up_nothing_and_wait_off_the_broker(make_site):
    site = make_site("huey+redis", app="store.jobs")
    jobs.alone.enqueue("first", None)
    site.start("-c", "2")
    site.wait("first")
    unijob.enqueue_all(jobs.alone.prepare(n, account="a") for n in range(1000))
    plain.note.enqueue("behind them all")
    site.wait("behind them all")

    report = site.report("status")
    counts = report["queues"]["default"]
    assert (report["blocked"], counts["ready"], counts["delayed"]) == (1000, 0, 0)
    journal.open_gate()
    site.wait("999 done", seconds=100)
    assert [mark for mark in site.marks() if isinstance(mark, int)] == list(range(1000))


def test_a_limit_holds_across_backends(stored):
    overrides = {"*.in_pairs": {"backend": "new"}}
    for routes in (overrides, {}):
        stored.configure(store=stored.store_url, backends={"new": f"{stored.url}2"}, overrides=routes)
        unijob.enqueue_all(jobs.in_pairs.prepare("pair", None) for _ in range(4))
    for name in ("default", "new"):
        stored.start("-c", "3", "--backend", name)
    stored.until(lambda: stored.store.count_entries() == 6)
    journal.open_gate()
    stored.wait("pair done", 8)
    assert (peak(stored, "pair"), len(stored.entries("pair"))) == (2, 8)


def test_a_long_job_keeps_its_slot_through_an_outage_and_a_killed_one_loses_it(hasty, stored):
    jobs.alone.enqueue("long", None, "alive")
    stored.start()
    [began] = stored.wait("long")
    jobs.alone.enqueue("doomed", None, "killed")
    doomed = stored.start()
    stored.wait("doomed")
    for account in ("alive", "killed"):
        jobs.alone.enqueue(f"after {account}", account=account)
    stored.start("-c", "2")
    stored.until(lambda: stored.store.count_entries() == 2)
    doomed.process.send_signal(signal.SIGKILL)
    killed = time.time()

    if stored.store_server:
        with stored.store_server.stopped():
            sent = jobs.prices.enqueue()
            plain.note.using(wait=timings.lease + 1).enqueue("every lease has run out")
            stored.wait("every lease has run out")
            assert not stored.entries("prices")
        assert stored.until(lambda: unijob.result(sent.id).state == "succeeded")
    stored.until(lambda: stored.entries("after killed") or len(stored.entries("doomed")) > 1)
    assert time.time() - killed < 20
    assert (time.time() - began.at > timings.lease, stored.entries("after alive")) == (True, [])
    journal.open_gate()
    stored.wait("after alive")


def test_discard_drops_new_jobs_but_never_a_retry(stored, seen):
    first = jobs.single.enqueue("first", ["OSError", "Later"])
    assert jobs.single.enqueue("dropped") is None
    assert seen == ["enqueued", "discarded"]
    stored.start()
    assert unijob.result(first.id).wait(40).state == "succeeded"
    stored.until(lambda: jobs.single.enqueue("next"))
    stored.wait("next")
    assert stored.marks() == ["first"] * 3 + ["next"]


def test_a_send_that_fails_takes_no_place(make_site):
    site = make_site("huey+redis")
    site.configure(store=f"sqlite:///{site.folder}/store.db")
    with site.server.stopped(), pytest.raises(unijob.EnqueueError) as raised:
        jobs.single.enqueue("unsent")
    assert unijob.result(raised.value.uncertain[0].id).state == "unknown"
    assert jobs.single.enqueue("sent")


def test_keys_are_hashed_and_a_job_from_before_its_limit_is_held_to_it(make_site):
    site = make_site("huey+redis", app="store.jobs")
    jobs.alone.enqueue("first", None, "a-secret-account")
    site.start("-c", "2")
    site.wait("first")
    site.adapter.send([jobs.alone.prepare("old", 0, "a-secret-account").envelope().replace(limit_key=None)])
    site.until(lambda: site.report("status")["blocked"] == 1)
    client = site.server.client()
    names = client.keys(f"unijob-store.{site.prefix}:limit:*")
    assert len(names) == 1
    assert b"secret" not in names[0] + client.get(names[0])


def test_inline_and_in_a_test():
    jobs.alone.enqueue("inline")
    with pytest.raises(unijob.UnsupportedOption, match="would wait for the job that enqueued it"):
        jobs.again.enqueue(1)
    with JobQueue() as job_queue:
        assert [bool(jobs.single.enqueue(n)) for n in range(2)] == [True, False]
        jobs.again.enqueue(2)
        assert job_queue.drain() == 4


@pytest.mark.parametrize("given", [{"to": 0}, {"key": "account"}, {"on_conflict": "drop"}, {"grup": "a"}])
def test_a_bad_limit_fails_where_it_is_declared(given):
    with pytest.raises(unijob.InvalidOption):
        unijob.Limit(**given)


def test_no_job_waits_behind_one_that_cannot_go_on(hasty, make_site):
    site = make_site("huey+sqlite", app="store.jobs")
    jobs.alone.enqueue("holder", None)
    site.start("-c", "2", "-q", "default")
    site.wait("holder")
    jobs.alone.using(queue="spare").enqueue("on a queue that is not served")
    site.drain("-q", "spare")
    jobs.alone.enqueue("small")
    jobs.roomy.enqueue("roomy", 0.2)
    jobs.roomy.enqueue("roomy")
    site.start("-q", "default")
    site.wait("roomy done", 2)

    done = site.command("migrate", "--from", "default", "--to", f"{site.url}2", code=1)
    assert "2     they are blocked" in done.stdout
    journal.open_gate()
    site.wait("small")


def test_equal_keys_are_one_key():
    instant = datetime.now(UTC)
    keys = [1, 1.0, Decimal("1.00"), "1", (instant, 0.5), [instant.astimezone(ZoneInfo("Asia/Tokyo")), Decimal("0.50")]]
    hashes = [jobs.alone.prepare("", account=key).envelope().limit_key for key in keys]
    assert [hashes.index(each) for each in hashes] == [0, 0, 0, 3, 4, 4]


def test_a_job_that_ends_while_the_store_is_down_does_not_have_later_ones_dropped(make_site, server, monkeypatch):
    site, store = make_site("huey+sqlite", app="store.jobs"), server("redis")
    site.configure(store=store.url)
    jobs.lonely.enqueue("first")
    site.start()
    site.wait("first")
    assert jobs.lonely.enqueue("dropped") is None
    with store.stopped():
        journal.open_gate()
        plain.note.enqueue("it has ended")
        site.wait("it has ended")
    monkeypatch.setattr(runtime[_clock.Clock], "ahead", timedelta(seconds=timings.lease))
    assert jobs.lonely.enqueue("next")


@pytest.mark.parametrize(
    "name", [*ONE_FOR_EACH_BROKER, "attached-rq+redis", "attached-huey+sqlite", "attached-huey+redis"]
)
def test_a_woken_job_does_not_queue_up_again(make_site, name):
    site = make_site(name, app="store.jobs")
    site.configure(store=f"sqlite:///{site.folder}/store.db")
    jobs.alone.enqueue("first", None)
    site.start()
    site.wait("first")
    jobs.alone.enqueue("woken")
    plain.held.enqueue("busy", gate="never")
    site.start()
    site.wait("busy")
    unijob.enqueue_all(plain.note.prepare("later") for _ in range(20))
    journal.open_gate()
    site.wait("woken")
    assert site.marks()[:4] == ["first", "busy", "first done", "woken"]
