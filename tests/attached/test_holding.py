"""What unijob keeps for a host goes on, whatever else is refused, overdue, emptied or stuck."""

import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest
import rq

import unijob
from attached import stubborn_jobs
from unijob._attached.holding import Holding
from unijob._execute import deliver
from unijob._timings import timings
from unijob.adapter import Counts
from unijob.errors import BrokerError, SendRefused, StoreError
from unijob.store import factory
from unijob_contract import jobs
from unijob_contract.waiting import wait_for


class Broker:
    """It takes every job but those that it has an error for."""

    def __init__(self, store):
        self.errors, self.tried, self.taken = {}, [], []
        self.holding = Holding(store, "host", self.publish)

    def publish(self, envelope, front):
        self.tried.append(envelope.id)
        if envelope.id in self.errors:
            raise self.errors[envelope.id]
        self.taken.append(envelope.id)

    def hold(self, *ids):
        for id in ids:
            envelope = jobs.note.prepare("held").envelope()
            assert self.holding.delay(envelope.replace(id=id, run_at=datetime.now(UTC) + timedelta(seconds=0.2)))
        wait_for(lambda: not self.holding.counts("default").delayed, 5)


@pytest.fixture
def broker(tmp_path):
    unijob.configure("inline://")
    return Broker(factory.from_url(f"sqlite:///{tmp_path}/store.db", None))


def test_a_refused_job_is_backed_off_or_parked_and_the_others_go_on(broker):
    broker.errors = {"full": SendRefused("full"), "large": SendRefused("too large", for_good=True), "bug": KeyError()}
    broker.hold("full", "large", "bug", "good")
    broker.holding.promote_due()
    broker.holding.promote_due()
    assert broker.tried == ["full", "large", "bug", "good"]
    [parked], _ = broker.holding.parked_page("", 10)
    assert (parked.id, parked.error.message) == ("large", "too large")

    broker.errors.clear()
    wait_for(lambda: broker.holding.promote_due() or len(broker.taken) == 3, 10)
    assert sorted(broker.taken) == ["bug", "full", "good"]


@pytest.mark.newest
def test_a_delayed_job_that_sqs_refuses_is_parked_and_the_next_one_is_sent(make_site, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    site = make_site("attached-celery+sqs")
    site.tuning = {"conf": {**site.tuning["conf"], "task_default_queue": site.prefix}}
    site.configure(store=f"sqlite:///{site.folder}/store.db")
    holding = site.adapter.holding
    large = jobs.note.prepare("large", "x" * 900_000).envelope()  # an earlier release accepted it
    for envelope in (large, jobs.note.prepare("small").envelope()):
        assert holding.delay(envelope.replace(run_at=datetime.now(UTC) + timedelta(seconds=1)))

    wait_for(lambda: holding.promote_due() or holding.counts("default") == Counts(0, 0, 0, 1), 30)
    assert [each.id for each in site.parked()] == [large.id]
    assert site.counts().ready == 1


def test_an_outage_parks_nothing_and_a_job_that_looks_like_one_blocks_no_other(broker):
    broker.errors = {"bad": BrokerError("no answer")}
    broker.hold("bad", "good")
    for _ in range(2):
        with pytest.raises(BrokerError):
            broker.holding.promote_due()
        wait_for(lambda: not broker.holding.counts("default").delayed, 5)
    assert broker.taken == ["good"]
    assert broker.holding.counts("default").ready == 1
    assert broker.holding.counts("default").failed == 0


def test_a_job_that_was_published_is_not_published_again_when_the_store_fails(broker, monkeypatch):
    def fail(*arguments):
        raise StoreError("down")

    broker.hold("once")
    with monkeypatch.context() as patch:
        patch.setattr(broker.holding.store, "remove_entry", fail)
        with pytest.raises(StoreError):
            broker.holding.promote_due()
    broker.holding.promote_due()
    assert broker.taken == ["once"]


def test_while_the_store_is_down_a_short_wait_goes_round_through_the_broker(hasty, broker):
    broker.holding.store.outage = time.monotonic() + 60, "down"
    soon = jobs.note.using(wait=5).prepare("soon").envelope()
    broker.holding.resend(soon)
    with pytest.raises(BrokerError, match="down"):
        broker.holding.resend(jobs.note.using(wait=3600).prepare("later").envelope())
    assert broker.taken == [soon.id]


def test_new_delays_work_after_the_store_has_come_back_empty(broker):
    broker.hold("lost")
    broker.holding.store.destroy()
    broker.hold("new")
    worker = Broker(broker.holding.store)
    worker.holding.promote_due()
    assert worker.taken == ["new"]


def test_huey_on_a_redis_that_has_come_back_empty_delays_and_retries(make_site):
    site = make_site("attached-huey+redis")
    site.start()
    jobs.note.using(wait=0.1).enqueue("before")
    site.wait("before")
    site.host.huey.storage.conn.flushdb()
    jobs.ruled.using(wait=0.1).enqueue("after", ["OSError"])
    site.wait("after", 2, seconds=15)


def test_huey_sends_a_message_again_whose_delivery_raised(make_site, monkeypatch):
    site = make_site("attached-huey+sqlite")
    huey = site.host.huey
    jobs.note.enqueue("again")
    with monkeypatch.context() as patch:
        patch.setattr(deliver, "execute", lambda *arguments, **options: 1 / 0)
        huey.execute(huey.dequeue())
    wait_for(lambda: site.adapter.promote_due() or huey.pending_count(), 10)
    huey.execute(huey.dequeue())
    assert site.marks() == ["again"]
    assert not site.counts().running


def test_the_hosts_overdue_jobs_on_rq_hide_none_of_ours_and_are_read_once(make_site):
    site = make_site("attached-rq+redis", tuning={})
    client = site.host.connection
    queue = rq.Queue("default", connection=client)
    registry = queue.scheduled_job_registry.key
    client.zadd(registry, {f"theirs-{number}": time.time() - 100 for number in range(5500)})

    jobs.note.using(wait=0.1).enqueue("behind them")
    wait_for(lambda: site.adapter.promote_due() or queue.count == 1, 10)
    reads = client.info("commandstats")["cmdstat_hget"]["calls"]
    site.adapter.promote_due()
    assert client.info("commandstats")["cmdstat_hget"]["calls"] == reads

    jobs.note.using(wait=3600).enqueue("among them")  # as from a producer whose clock is behind
    client.zadd(registry, {client.zrange(registry, -1, -1)[0]: time.time() - 200})
    site.adapter.promote_due()
    assert queue.count == 2
    assert client.zcard(registry) == 5500


@pytest.mark.parametrize(("name", "flags"), [("rq+redis", []), ("huey+sqlite", ["-k", "process", "-c", "1"])])
def test_a_job_that_was_killed_does_not_expire(hasty, make_site, name, flags):
    site = make_site(f"attached-{name}", tuning={"flags": flags}, app=stubborn_jobs.__name__)
    site.start("default")
    jobs.note.enqueue("idle")
    site.wait("idle")
    stubborn_jobs.is_killed_after_it_expires.using(expires=2.5).enqueue()
    first, second = site.wait("begun", 2)
    assert first.pid != second.pid


@pytest.mark.parametrize(
    ("broker", "kind"),
    [("redis", "RedisHuey"), pytest.param("sqlite", "LeasedSqliteHuey", marks=pytest.mark.newest)],
)
def test_a_job_that_holds_the_gil_runs_once_on_huey(hasty, make_site, broker, kind):
    tuning = {"class": kind, "flags": ["-k", "process", "-w", "2", "-m", "0.1"]}
    site = make_site(f"attached-huey+{broker}", tuning=tuning, app=stubborn_jobs.__name__)
    stubborn_jobs.holds_the_gil.enqueue("busy")
    site.start()
    site.wait("busy done")
    assert site.marks() == ["busy", "busy done"]


def test_a_job_that_holds_the_gil_keeps_its_limits_slot(hasty, make_site):
    site = make_site("attached-celery+redis", tuning={"flags": ["-c", "2"]}, app=stubborn_jobs.__name__)
    stubborn_jobs.holds_the_gil_under_a_limit.enqueue("first")
    site.start("default")
    site.wait("first")
    stubborn_jobs.holds_the_gil_under_a_limit.enqueue("second")
    site.wait("second done")
    assert site.marks() == ["first", "first done", "second", "second done"]


SHOWS_ITSELF = """
import sys
from unijob.store import factory
store = factory.from_url(sys.argv[1], None)
print(store.presence.show(), flush=True)
input()
"""


@pytest.mark.parametrize("kind", ["sqlite", "redis", pytest.param("postgresql", marks=pytest.mark.newest)])
def test_a_store_vouches_for_a_process_until_it_dies_but_not_for_ever(server, tmp_path, kind):
    url = f"sqlite:///{tmp_path}/store.db" if kind == "sqlite" else server(kind).url
    presence = factory.from_url(url, None).presence
    command = [sys.executable, "-c", SHOWS_ITSELF, url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        name = process.stdout.readline().strip()
        assert presence.vouches_for(name, silent_for=0)
        assert not presence.vouches_for(name, silent_for=timings.silence)
        process.kill()
    wait_for(lambda: not presence.vouches_for(name, silent_for=0), 10)
