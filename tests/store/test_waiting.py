"""Where limits, rates and pauses meet each other, cancels, expiry, refusals and a broker that has lost its data."""

import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path

import pytest

import unijob
from store import jobs
from support.released import released_0_3  # noqa: F401
from unijob import Limit, Rate, _clock
from unijob._admin.cancel import cancel_all
from unijob._admin.status import standing
from unijob._config import registry
from unijob._config.settings import settings
from unijob._execute.deliver import deliver
from unijob._features.gates.agenda import SWEEP
from unijob._features.pause.pauses import Pauses, State
from unijob._features.schedules.declaring import declared
from unijob._features.schedules.scheduler import Scheduler, send_tick
from unijob._features.sweeps import replace_lost_sweeps
from unijob._middleware import Role
from unijob._runtime import runtime
from unijob.errors import BrokerError, SendRefused
from unijob_contract import jobs as plain
from unijob_contract import journal

DISCARD = Limit(on_conflict="discard")


@pytest.fixture
def ran():
    return []


@pytest.fixture
def declare(ran):
    """Declares a job that notes its argument, and then does what `during` has for that."""

    def declare(name="work", during=None, **options):
        def work(mark=None):
            ran.append(mark)
            if during and mark in during:
                during[mark]()

        return unijob.job(work, name=name, **options)

    return declare


def pass_time(seconds):
    runtime[_clock.Clock].ahead += timedelta(seconds=seconds)


def as_another_worker(job_queue):
    """Deliver the waiting jobs from inside a job, which holds its slot meanwhile."""
    adapter = job_queue._adapter

    def deliver_all():
        for envelope in adapter.jobs:
            adapter.waiting.remove(envelope)
            deliver(adapter, envelope.dumps(), envelope.queue)

    thread = threading.Thread(target=deliver_all)
    thread.start()
    thread.join()


def left_in_the_store():
    store = settings().opened_store
    return sorted([*store._maps, *(key for key in store._records if key != "format" and store.peek(key))])


@pytest.mark.parametrize("cause", ["limit", "rate", "pause"])
def test_jobs_wait_by_priority_and_then_age_and_leave_nothing(job_queue, declare, ran, cause):
    def send_the_others():
        for mark, priority in [("lazy", 9), ("older", 5), ("younger", 5), ("urgent", 0)]:
            job.using(priority=priority).enqueue(mark)
            as_another_worker(job_queue)

    options = {"limit": {"limit": Limit()}, "rate": {"rate": Rate(1, per=60)}, "pause": {}}[cause]
    job = declare(during={"first": send_the_others} if cause == "limit" else None, **options)
    job.enqueue("first")
    job_queue.drain()
    if cause == "rate":
        job.enqueue("next")  # which is on its way back at once
        job_queue.drain()
        send_the_others()
    if cause == "pause":
        unijob.pause("default")
        send_the_others()
        unijob.resume("default")
        as_another_worker(job_queue)  # in the order of sending
    job_queue.drain(advance=600)

    assert ran[-4:] == ["urgent", "older", "younger", "lazy"]
    assert job_queue._adapter.waiting == []
    assert cause == "pause" or left_in_the_store() == []


@pytest.mark.parametrize("cause", ["limit", "rate", "pause"])
@pytest.mark.parametrize("refusal", ["for good", "for now", "unexplained"])
def test_a_refused_job_holds_up_no_other(job_queue, declare, ran, monkeypatch, cause, refusal):
    adapter, refused, resend = job_queue._adapter, [], job_queue._adapter.resend

    def refusing(envelopes, *, front=False):
        if refused and envelopes[0].id == refused[0]:
            if refusal == "unexplained":
                raise BrokerError("no")
            raise SendRefused("no", refused=refused, for_good=refusal == "for good")
        resend(envelopes, front=front)

    def send_the_others():
        refused.append(job.enqueue("refused").id)
        job.enqueue("a")
        job.enqueue("b")
        as_another_worker(job_queue)

    monkeypatch.setattr(adapter, "resend", refusing)
    options = {"limit": {"limit": Limit()}, "rate": {"rate": Rate(1, per=5)}, "pause": {}}[cause]
    job = declare(during={"first": send_the_others} if cause == "limit" else None, **options)
    job.enqueue("first")
    job_queue.drain()
    if cause == "pause":
        unijob.pause("default")
    if cause != "limit":
        send_the_others()
    unijob.resume("default")
    job_queue.drain(advance=120)
    assert ran == ["first", "a", "b"]

    refused.clear()
    unijob.resume("default")  # a worker does this part in the background
    job_queue.drain(advance=120)
    if refusal == "for good":
        assert [each.error.type for each in job_queue.parked] == ["SendRefused"]
        assert ran == ["first", "a", "b"]
    else:
        assert ran == ["first", "a", "b", "refused"]


def test_an_outage_parks_nothing_and_keeps_the_order(job_queue, declare, ran, monkeypatch):
    def down(envelopes, *, front=False):
        raise BrokerError("down")

    job = declare()
    unijob.pause("default")
    unijob.enqueue_all(job.prepare(n) for n in range(5))
    job_queue.drain()
    with monkeypatch.context() as outage:
        outage.setattr(job_queue._adapter, "resend", down)
        unijob.resume("default")
    unijob.resume("default")
    job_queue.drain()
    assert ran == [0, 1, 2, 3, 4]


def test_many_keys_cost_nothing_until_they_are_due(job_queue, declare, ran, monkeypatch):
    job = declare(rate=Rate(1, per=3600, key=lambda mark: mark))
    unijob.enqueue_all(job.prepare(key) for key in range(50) for _ in range(3))
    job_queue.drain()
    sent, resend = [], job_queue._adapter.resend
    monkeypatch.setattr(job_queue._adapter, "resend", lambda some, **how: (sent.extend(some), resend(some, **how)))
    job_queue.drain(advance=3500)
    assert len(ran) == 50
    assert sent == []

    job_queue.drain(advance=3 * 3600)
    assert len(ran) == 150
    assert Counter(each.job for each in sent)[SWEEP] < 20
    assert left_in_the_store() == []


@pytest.mark.parametrize("noticed_by", ["a new job", "a worker"])
def test_a_waitlist_outlasts_a_purge_of_the_broker(job_queue, declare, ran, noticed_by):
    job = declare(rate=Rate(1, per=2))
    unijob.enqueue_all(job.prepare(n) for n in range(30))
    job_queue.drain()
    job_queue._adapter.waiting.clear()  # which had the second job, and the sweep
    pass_time(40)
    if noticed_by == "a worker":
        replace_lost_sweeps(Pauses.current().fresh(), Role(job_queue._adapter))
    else:
        job.enqueue("new")
    job_queue.drain(advance=100)
    assert set(ran) >= {0, *range(2, 30)}
    replace_lost_sweeps(Pauses.current().fresh(), Role(job_queue._adapter))
    assert left_in_the_store() == []


def test_a_paused_queue_keeps_no_shared_slot(job_queue, declare, ran):
    def send_the_others():
        job.using(queue="mail").enqueue("paused")
        job.enqueue("behind it")
        as_another_worker(job_queue)
        unijob.pause("mail")

    job = declare(limit=Limit(), during={"first": send_the_others})
    job.enqueue("first")
    job_queue.drain()
    assert ran == ["first", "behind it"]
    unijob.resume("mail")
    job_queue.drain()
    assert ran == ["first", "behind it", "paused"]


@pytest.mark.parametrize("option", ["limit", "rate"])
@pytest.mark.parametrize("names", [[("old", []), ("new", ["old"])], [("new", ["old"]), ("new", [])]])
def test_the_releases_around_a_rename_share_a_key(job_queue, declare, ran, option, names):
    options = {"limit": Limit()} if option == "limit" else {"rate": Rate(1, per=60)}

    def next_release():
        runtime[registry.Registry].jobs.pop(names[0][0])
        runtime[registry.Registry].aliases.clear()
        declare(names[1][0], aliases=names[1][1], **options).enqueue("second")
        as_another_worker(job_queue)
        ran.append("first ends")

    declare(names[0][0], aliases=names[0][1], during={"first": next_release}, **options).enqueue("first")
    job_queue.drain(advance=120)
    assert ran == ["first", "first ends", "second"]


@pytest.mark.parametrize("what", ["cancel", "pause", "expiry"])
def test_a_job_is_checked_again_after_it_has_waited_for_its_start(job_queue, declare, ran, monkeypatch, what):
    job = declare(rate=Rate(1, per=10))
    job.enqueue("first")
    waiting, sleep = job.using(expires=30).enqueue("second"), _clock.sleep
    meanwhile = {
        "cancel": lambda: unijob.cancel(waiting.id),
        "pause": lambda: unijob.pause("default"),
        "expiry": lambda: monkeypatch.setattr(_clock, "now", lambda: waiting.expires_at + timedelta(seconds=1)),
    }[what]
    if what == "expiry":  # the store's clock stands still, so that the start is not simply too late
        store = settings().opened_store
        monkeypatch.setattr(store, "now", lambda now=_clock.now: now().timestamp())
    waits = []

    def sleep_and_act(seconds):
        sleep(seconds)
        if seconds > 0:
            waits.append(seconds)
            meanwhile()

    monkeypatch.setattr(_clock, "sleep", sleep_and_act)
    job_queue.drain(advance=15)
    assert waits
    assert ran == ["first"]


@pytest.mark.parametrize("keys", ["the same", "for each limit", "for each rate"])
def test_a_limit_with_a_rate_blocks_a_job_only_a_few_times(own_hooks, keys):
    unijob.configure("thread://")
    events, done = Counter(), threading.Semaphore(0)
    unijob.subscribe(lambda event: events.update([event.name]))
    limit = Limit(key=(lambda n: n % 2) if keys == "for each limit" else None)
    rate = Rate(100, key=(lambda n: n % 2) if keys == "for each rate" else None)

    @unijob.job(name="both", limit=limit, rate=rate)
    def both(n):
        time.sleep(0.04 if n % 3 == 0 else 0)  # now the limit binds, and now the rate
        done.release()

    unijob.enqueue_all(both.prepare(n) for n in range(60))
    assert all(done.acquire(timeout=10) for _ in range(60))
    assert events["blocked"] < 5 * 60


def test_threads_share_their_writes_to_a_limit(make_site, monkeypatch):
    make_site("huey+redis")
    store, writes, all_run = settings().opened_store, [], threading.Barrier(30)
    swap = store._exchange

    def slow_swap(key, *given):
        if key.startswith("limit:"):
            writes.append(key)
            time.sleep(0.02)
        return swap(key, *given)

    monkeypatch.setattr(store, "_exchange", slow_swap)
    job = unijob.job(lambda: all_run.wait(30) and None, name="wide", limit=Limit(to=30))
    payloads = [job.prepare().envelope().dumps() for _ in range(30)]
    with ThreadPoolExecutor(30) as threads:
        list(threads.map(lambda payload: deliver(settings().adapter, payload, "default"), payloads))
    assert 2 <= len(writes) < 60


class TestDiscarding:
    def test_an_expired_job_drops_no_other(self, job_queue, declare, ran):
        job = declare(limit=DISCARD)
        job.using(expires=10).enqueue("expired")
        assert job.enqueue("dropped") is None
        pass_time(11)
        job.enqueue("fresh")
        job_queue.drain()
        assert ran == ["fresh"]
        assert left_in_the_store() == []

    def test_a_member_of_a_cancelled_flow_drops_no_other(self, job_queue, declare, ran):
        job = declare(limit=DISCARD)
        flow = unijob.chain(job.using(wait=60).prepare("member"), plain.note.prepare("next")).enqueue()
        assert job.enqueue("dropped") is None
        unijob.cancel(flow.id)
        job.enqueue("fresh")
        job_queue.drain(advance=61)
        assert ran == ["fresh"]

    def test_a_job_counts_for_as_long_as_it_waits_for_its_rate(self, job_queue, declare, ran):
        job = declare(limit=DISCARD, rate=Rate(1, per=86_400))
        for mark in ("first", "second"):
            job.enqueue(mark)
            job_queue.drain()
        for _ in range(3):
            assert job.enqueue("dropped") is None
            job_queue.drain(advance=7200)
        job_queue.drain(advance=86_400)
        assert ran == ["first", "second"]

    def test_a_job_counts_for_as_long_as_it_waits_for_a_slot_or_a_resume(self, job_queue, declare, ran):
        def block_it():
            # It was sent while the store was down, so nothing dropped it.
            job_queue._adapter.send([job.using(queue="mail").prepare("blocked").envelope()])
            as_another_worker(job_queue)
            unijob.pause("mail")

        job = declare(limit=Limit(on_conflict="discard", group="g"))
        declare("holder", limit=Limit(group="g"), during={"holder": block_it}).enqueue("holder")
        other = declare("other", limit=DISCARD, queue="mail")
        job_queue.drain()
        other.enqueue("set aside")
        job_queue.drain(advance=7200)
        assert job.enqueue("dropped") is None
        assert other.enqueue("dropped") is None
        unijob.resume("mail")
        job_queue.drain()
        assert sorted(ran) == ["blocked", "holder", "set aside"]

    def test_a_job_that_nothing_can_show_counts_for_an_hour(self, job_queue, declare):
        job = declare(limit=DISCARD)
        job.using(wait=600).enqueue()
        job_queue._adapter.waiting.clear()
        pass_time(4100)
        assert job.enqueue() is None
        pass_time(200)
        assert job.enqueue()

    def test_ticks_are_dropped_also_after_a_cancel_by_name(self, job_queue, declare):
        unijob.schedule("often", declare(limit=DISCARD).prepare(), every=1)
        cancel_all([], "work")
        pass_time(1)
        assert sum(bool(send_tick(declared()["often"], tick)) for tick in range(30)) == 1

    def test_another_tenants_call_is_other_work_under_the_same_limit(self, job_queue, declare, ran):
        tenant = ContextVar("customer", default=None)
        unijob.carry(tenant, distinct=True)

        def run_the_others():
            as_another_worker(job_queue)
            ran.append("a ends")

        job = declare(limit=DISCARD, during={"a": run_the_others})
        for name in "abab":
            tenant.set(name)
            job.enqueue(name)
        job_queue.drain()
        assert ran == ["a", "a ends", "b"]

    @pytest.mark.parametrize("name", ["celery+redis", "attached-rq+redis"])
    def test_a_job_counts_for_as_long_as_its_broker_shows_it(self, make_site, monkeypatch, name):
        site = make_site(name, app="store.jobs")
        jobs.lonely.enqueue("purged")
        assert jobs.lonely.enqueue("dropped") is None
        site.adapter.sweep_waiting(["default"], lambda waiting: jobs.lonely.prepare("").envelope(), lambda moved: None)
        assert jobs.lonely.enqueue("fresh")
        monkeypatch.setattr(runtime[_clock.Clock], "ahead", timedelta(hours=5))
        assert jobs.lonely.enqueue("dropped") is None


def test_a_resume_lifts_only_what_it_names():
    state = State()
    state.add_rule("tenant-*", pauses=True)
    state.add_rule("tenant-[!9]", pauses=False)
    assert [queue for queue in ("tenant-1", "tenant-9", "tenant-10") if state.is_paused(queue)] == [
        "tenant-9",
        "tenant-10",
    ]


def test_queues_that_were_once_paused_leave_no_rules(job_queue):
    queues = tuple(f"q{n}" for n in range(20))
    unijob.pause("mail", *queues)
    unijob.resume(*queues)
    pauses = Pauses.current()
    assert pauses.read().rules == [("mail", True)]
    assert pauses.unpaused(queues) is pauses.fresh().unpaused(queues)
    unijob.resume("mail")
    assert left_in_the_store() == []


def test_the_record_of_a_schedule_lasts_until_the_schedule_has_long_been_gone(job_queue, declare):
    job = declare()
    with runtime.isolated():
        unijob.schedule("gone", job.prepare(), every=60)
        Scheduler().look()
    unijob.schedule("stays", job.prepare(), every=60)
    counts = []
    for _ in range(2):
        pass_time(60 * 86_400)
        Scheduler().look()
        counts.append(sum(key.startswith("schedule:") for key in left_in_the_store()))
    assert counts == [2, 1]


def test_migrate_takes_the_jobs_that_were_set_aside(make_site):
    site = make_site("attached-huey+sqlite")
    unijob.pause("default")
    for n in range(3):
        deliver(site.adapter, plain.note.prepare(n).envelope().dumps(), "default")
    plain.note.enqueue(3)
    target = f"huey+sqlite:///{site.folder}/target.db"
    assert "Moved 4, and left 0." in site.command("migrate", "--from", "default", "--to", target).stdout
    assert site.report("status")["queues"]["default"]["ready"] == 0
    site.command("worker", "--burst", "-c", "1", "--url", target)
    assert site.marks() == [0, 1, 2, 3]


def test_blocked_jobs_follow_a_move_that_keeps_the_store(hasty, make_site):
    site = make_site("huey+sqlite", app="store.jobs")
    store = f"sqlite:///{site.folder}/store.db"
    site.configure(store=store)
    for n in range(4):
        deliver(site.adapter, jobs.paced.prepare(n).envelope().dumps(), "default")
    site.url += "2"
    site.command("migrate", "--from", site.url[:-1], "--to", site.url)
    site.configure(store=store)
    site.start()
    site.until(lambda: sorted(site.marks()) == [0, 1, 2, 3])


def test_what_0_3_0_left_waiting_runs_and_lasts(hasty, make_site, released_0_3):  # noqa: F811
    package, _, others = released_0_3["PYTHONPATH"].partition(":")
    release = {"PYTHONPATH": f"{package}:{Path(__file__).parents[1]}:{others}"}  # with today's jobs
    site = make_site("attached-rq+redis", app="store.jobs")
    site.command("pause", "mail", **release)
    jobs.alone.enqueue("holder", None)
    old = [site.start(**release)]
    [holder] = site.wait("holder")
    unijob.enqueue_all(jobs.alone.prepare("limited") for _ in range(3))
    plain.mail.enqueue("paused")
    old.append(site.start(**release))
    site.until(lambda: standing(site.adapter).queues["mail"].ready == 1 and site.counts("mail").ready == 0)
    unijob.enqueue_all(jobs.paced.prepare(n) for n in range(10))
    site.until(lambda: settings().opened_store.count_entries() > 5)
    old[1].stop()
    old[0].kill()
    os.kill(holder.pid, signal.SIGKILL)  # RQ gives a job's process a group of its own
    assert settings().opened_store.count_entries() > 3

    journal.open_gate()
    site.start()
    site.wait("limited done", 3)
    site.until(lambda: set(site.marks()) >= set(range(10)))
    assert not site.entries("paused")
    store = settings().opened_store
    assert store._connect().ttl(f"{store._namespace}:{Pauses.current()._key}") == -1  # or volatile-lru could evict it
    unijob.resume("mail")
    site.wait("paused")


def test_check_says_what_an_evicting_redis_may_lose(make_site):
    site = make_site("huey+redis")
    client = site.server.client()
    client.config_set("maxmemory", "10gb", "maxmemory-policy", "volatile-lru")
    try:
        assert "volatile-lru" in " ".join(settings().opened_store.risks())
    finally:
        client.config_set("maxmemory", "0", "maxmemory-policy", "noeviction")
