"""Brokers that are full, read-only or blocked, machines that pause or vanish, and commands that race."""

import os
import signal
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest

import unijob
from conftest import ON_REDIS, ONE_FOR_EACH_BROKER
from moving.looking import elsewhere, migrate, waiting
from store import jobs as stored
from support import raw
from support.proxy import Proxy
from support.servers import PASSWORD, Redis
from unijob._admin.status import standing
from unijob._config.settings import settings
from unijob._timings import timings
from unijob.adapter import Failure, Parked
from unijob_contract import jobs, journal
from unijob_engine.rabbitmq.connection import Connection, Nacked


def park(site, count):
    envelopes = [jobs.note.prepare(n).envelope() for n in range(count)]
    for envelope in envelopes:
        site.adapter.park(Parked.of(envelope, Failure("ValueError", "no")))
    return envelopes


@pytest.mark.parametrize("name", [*ON_REDIS, "attached-huey+redis"])
def test_a_full_redis_refuses_new_jobs_and_can_be_drained(make_site, name):
    site = make_site(name, app="store.jobs")
    kept = stored.single.using(wait=1 if name in ON_REDIS else 0).enqueue("waited")  # a stock Huey cannot move it
    jobs.mutates.enqueue([])
    jobs.fails.enqueue("parked")
    with site.server.full():
        with pytest.raises(unijob.EnqueueError, match="maxmemory"):
            jobs.fails.enqueue("refused")
        site.start()
        assert unijob.result(kept.id).wait(40).state == "succeeded"
        site.wait("mutates", 2)
        site.until(lambda: site.parked() and not site.counts().running)
        assert site.report("status")["queues"]["default"]["failed"] == 1
        assert len(site.report("failed", "discard", "--all")["discarded"]) == 1
    assert sorted(site.marks()) == ["mutates", "mutates", "parked", "waited"]


@pytest.mark.parametrize("name", ["rq+redis", "attached-rq+redis", "attached-celery+redis", "attached-huey+redis"])
def test_after_a_failover_the_new_primary_is_used(make_site, tmp_path, name):
    site = make_site(name)
    direct = site.url
    with Proxy(site.server.port) as proxy, Redis(tmp_path / "new") as new, ExitStack() as stack:
        stack.callback(setattr, site, "url", direct)
        site.url = direct.replace(str(site.server.port), str(proxy.port))
        site.configure(overrides={"*.note": {"keep_result": 60}})
        if name in ON_REDIS:
            site.start_idle()
        jobs.note.enqueue("before")
        proxy.target = new.port
        stack.enter_context(site.server.read_only())

        def sent():
            try:
                return unijob.result((envelope := jobs.note.enqueue("after")).id).state != "unknown" and envelope
            except unijob.UnijobError:
                return None

        envelope = site.until(sent, 10)
        if name in ON_REDIS:
            assert unijob.result(envelope.id).wait(30).state == "succeeded"


@contextmanager
def paused(worker):
    os.kill(worker.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(worker.process.pid, signal.SIGCONT)


@contextmanager
def locked(site):
    with raw.database(site) as db:
        db.execute("begin immediate")
        yield


@pytest.mark.parametrize("name", ["huey+sqlite", "dramatiq+redis"])
@pytest.mark.parametrize("fault", ["no writes", "pause", "clock step"])
def test_a_lease_that_could_not_be_renewed_starts_no_second_run(hasty, make_site, name, fault):
    site = make_site(name)
    jobs.held.enqueue("held")
    worker = site.start("-c", "2")
    site.wait("held")
    if fault != "pause":
        site.start_idle()
    if fault == "clock step" and site.server:  # to the broker, that is a lease which ended long ago
        key = site.adapter.key("default", "leases")
        site.adapter.client.zadd(key, dict.fromkeys(site.adapter.client.zrange(key, 0, -1), 1))
    elif fault == "clock step":
        with raw.database(site) as db:
            db.execute("update unijob_leases set expiry = 1")
    else:
        with paused(worker) if fault == "pause" else site.server.read_only() if site.server else locked(site):
            time.sleep(timings.lease + timings.grace + 1)  # the length of the fault
    jobs.note.using(wait=2 * timings.grace).enqueue("later")
    site.wait("later")
    assert len(site.entries("held")) == 1


@pytest.mark.parametrize("name", ["celery+amqp", "attached-dramatiq+amqp"])
def test_jobs_for_a_deleted_queue_are_parked_and_hold_up_no_other(make_site, name):
    site = make_site(name)
    with raw.channel(site) as channel:
        unijob.enqueue_all(jobs.mail.using(wait=1.9).prepare(n) for n in range(40))
        channel.queue_delete(getattr(site.adapter, "behind", site.adapter).topology.ready("mail"))
    jobs.note.using(wait=1.9).enqueue("other")
    site.until(lambda: site.counts().ready == 1 and site.counts("mail").failed == 40)

    assert {each.error.message for each in site.parked()} == {"its queue had been deleted when it came due"}
    site.command("failed", "retry", "--all")
    assert site.counts("mail").ready == 40


def test_a_dry_run_does_not_use_up_a_quorum_queues_deliveries(make_site):
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 2}
    site = make_site("attached-celery+amqp", tuning={})
    site.host.app.amqp.queues.add("celery", queue_arguments=arguments)
    sent = [jobs.note.enqueue(n) for n in range(3)]
    site.host.app.send_task("stranger", queue=site.host.app.amqp.queues["celery"])
    for _ in range(5):
        done = migrate(site.adapter, elsewhere(site), dry_run=True)
        assert (done.moved.total(), done.left.total()) == (3, 1)
    assert waiting(site.adapter) == [*sent, None]


def test_a_rabbitmq_alarm_repeats_nothing_and_is_named(hasty, make_site):
    site = make_site("dramatiq+amqp")
    jobs.fails_at_the_gate.enqueue()
    worker = site.start()
    site.wait("run")
    with site.server.full():
        for _ in range(3):
            with pytest.raises(unijob.EnqueueError, match="memory or disk alarm"):
                jobs.note.enqueue("uncertain")
        journal.open_gate()
        site.until(lambda: "alarm" in worker.log)
        time.sleep(timings.settle + 1)  # the length of the fault
    site.until(site.parked)
    jobs.note.enqueue("last")
    site.wait("last")
    assert ([run.attempt for run in site.entries("run")], len(site.entries("uncertain"))) == ([1, 2], 1)


def test_the_job_of_a_machine_that_vanishes_is_back_within_30_s_on_rabbitmq(make_site):
    site = make_site("celery+amqp")
    with Proxy(site.server.port) as proxy:
        jobs.held.enqueue("held")
        doomed = site.start(UNIJOB_URL=site.url.replace(str(site.server.port), str(proxy.port)))
        site.wait("held")
        site.start()
        proxy.silent, vanished = True, time.time()
        doomed.kill()
        assert site.wait("held", 2)[1].at - vanished < 30


@pytest.mark.parametrize("name", [*ONE_FOR_EACH_BROKER, "attached-huey+redis"])
@pytest.mark.parametrize("command", ["failed retry --all", "migrate --from default --to huey+sqlite:///other.db"])
def test_two_commands_at_once_take_each_job_once(make_site, name, command):
    site = make_site(name)
    sent = park(site, 600)
    both = [site.launch([sys.executable, "-m", "unijob", *command.split()]) for _ in range(2)]
    assert [each.wait() for each in both] == [0, 0], both[0].log + both[1].log

    moved = []
    elsewhere(site).sweep_parked(moved.append)
    assert sorted(each.id for each in [*moved, *waiting(site.adapter)]) == [each.id for each in sent]


@pytest.mark.parametrize("name", ["huey+sqlite", "rq+redis", "attached-huey+sqlite"])
def test_one_parked_job_is_found_without_reading_the_others(make_site, name, monkeypatch):
    site, found = make_site(name), []
    wanted = park(site, 50)[20]
    read = []
    monkeypatch.setattr(Parked, "loads", lambda *given, loads=Parked.loads: read.append(1) or loads(*given))
    site.adapter.find_parked(wanted.id, found.append)
    assert ([each.id for each in found], len(read)) == ([wanted.id], 1)


@pytest.mark.parametrize("name", [*ONE_FOR_EACH_BROKER, "celery+redis", "dramatiq+redis"])
def test_a_migration_holds_only_a_few_megabytes_at_a_time(make_site, name):
    site, batches = make_site(name), []
    unijob.enqueue_all(jobs.note.prepare(n, secret="x" * 1_000_000 if n > 5 else "") for n in range(30))
    site.adapter.sweep_waiting(["default"], lambda each: unijob.Envelope.loads(each.content), batches.append)
    assert sum(map(len, batches)) == 30
    assert max(sum(len(each.arguments) for each in batch) for batch in batches) < 6_000_000


@pytest.mark.parametrize("name", ONE_FOR_EACH_BROKER)
def test_status_without_the_application_does_not_call_a_prefix_drained(make_site, name):
    site = make_site(name)
    jobs.note.enqueue("waits")
    printed = site.command("status", UNIJOB_APP="").stdout
    assert ("Drained." in printed, "queue_prefix" in printed, "-A" in printed) == (False, True, True)
    assert name.endswith("amqp") or site.prefix in printed
    assert standing(site.adapter).drained is False


@pytest.mark.parametrize("url", ["rq+unix://{}", "celery+redis+socket://{}?virtual_host=3", "huey+redis://{}?db=2"])
def test_a_redis_on_a_unix_socket(server, make_site, tmp_path_factory, url):
    path = tmp_path_factory.mktemp("s") / "r.sock"

    class OnASocket(Redis):
        extra = ("--unixsocket", path)

    server("redis")  # skips without the program
    site = make_site("huey+sqlite")
    with OnASocket(path.parent):
        site.url = url.format(f":{PASSWORD.replace('/', '%2F').replace('@', '%40').replace('#', '%23')}@{path}")
        site.configure(overrides={"*.note": {"keep_result": 60}})
        sent = jobs.note.enqueue("local")
        site.drain()
        assert (unijob.result(sent.id).state, "s3cret" in settings().opened_store.name) == ("succeeded", False)


FORKS = """
import os, sys, threading, time, unijob
from unijob_contract import jobs
{configure}
sent = jobs.note.enqueue("parent")
def read():
    while True:
        unijob.result(sent.id)
threading.Thread(target=read, daemon=True).start()
parent = os.getpid()
for _ in range(8):
    time.sleep(0.02)
    if not os.fork():
        while os.getppid() == parent:
            time.sleep(0.01)
        for n in range(10):
            jobs.note.enqueue(n)
        jobs.journal.write_outside("sent")
        os._exit(0)
"""


@pytest.mark.parametrize("name", ["huey+sqlite", "attached-huey+sqlite"])
def test_a_fork_beside_a_reading_thread_loses_no_job_on_sqlite(make_site, name):
    site = make_site(name)
    site.configure(overrides={"*.note": {"keep_result": 60}})
    module = getattr(site, "module", "unijob_contract.configured")
    producer = site.launch([sys.executable, "-W", "ignore", "-c", FORKS.format(configure=f"import {module}")])
    assert producer.wait() == 0, producer.log
    site.wait("sent", 8)
    assert site.counts().ready == 81


def test_senders_that_declare_a_delay_queue_at_the_same_moment_are_all_confirmed(make_site, monkeypatch):
    site = make_site("celery+amqp")
    jobs.note.using(wait=3600).enqueue("declares the rung")
    publish, refusals = Connection.publish, []

    def as_without_a_leader(connection, messages):
        """The real moment lasts for milliseconds, and about one race in fifty meets it."""
        if site.adapter.topology.is_rung(messages[0][0]) and len(refusals) < 2:
            refusals.append(messages)
            raise Nacked(messages, [])
        return publish(connection, messages)

    monkeypatch.setattr(Connection, "publish", as_without_a_leader)
    jobs.note.using(wait=0.5).enqueue("delayed")
    site.start()
    assert (len(site.wait("delayed")), len(refusals)) == (1, 2)
