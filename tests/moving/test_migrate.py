import json
import signal
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from cryptography.fernet import Fernet
from msgspec import Raw

import unijob
from conftest import ATTACHED, SET_UPS
from moving.looking import elsewhere, migrate, waiting
from support.servers import free_port
from unijob._admin.status import standing
from unijob._config.adapters import open_url
from unijob.adapter import Failure, Parked
from unijob.errors import BrokerError
from unijob_contract import jobs
from unijob_contract.waiting import wait_for

EVERY = [*SET_UPS, *ATTACHED]
ONE_OF_EACH_KIND = ["huey+sqlite", "rq+redis", "celery+amqp", "attached-huey+redis"]


def notes(count, **changes):
    return [jobs.note.prepare(n).envelope().replace(**changes) for n in range(count)]


def in_order(envelopes):
    """Each queue and priority keeps its order; nothing is said of the order between them."""
    return sorted(envelopes, key=lambda each: (each.run_at is not None, each.queue, each.priority))


@pytest.mark.parametrize(("old", "new"), list(zip(EVERY, EVERY[4:] + EVERY[:4], strict=True)))
def test_every_job_arrives_whole_and_in_its_order(make_site, old, new):
    target, source = make_site(new).adapter, make_site(old).adapter
    both = [each.capabilities("mail") for each in (source, target)]
    sent = notes(600) + notes(3, priority=1 if all(can.priority for can in both) else 5)
    sent += notes(3, queue="mail" if all(can.queue for can in both) else "default")
    begun = {"attempt": 3, "failures": (2,), "context": Raw(b'{"tenant":"a"}'), "progress": Raw(b"[]")}
    sent += notes(1, run_at=datetime.now(UTC) + timedelta(hours=1), timeout=timedelta(seconds=9), **begun)
    parked = Parked.of(notes(1, attempt=2)[0], Failure("ValueError", "no", "the traceback"))
    source.send(sent)
    source.park(parked)

    rehearsal = migrate(source, target, dry_run=True)
    assert (waiting(target), in_order(waiting(source))) == ([], in_order(sent))
    done = migrate(source, target)

    assert (done.moved, done.moved.total(), done.left) == (rehearsal.moved, 608, {})
    assert in_order(waiting(target)) == in_order(sent)
    found = []
    target.sweep_parked(found.append)
    assert found == [parked]
    assert standing(source).drained is (None if source.counts(["default"])["default"].running is None else True)
    assert standing(target).drained is False


@pytest.mark.parametrize("name", [*ONE_OF_EACH_KIND, "dramatiq+redis"])
def test_what_is_not_selected_keeps_its_place_and_its_time(make_site, name):
    site = make_site(name)
    target = elsewhere(site)
    unijob.enqueue_all(job.prepare(n) for n in range(600) for job in (jobs.note, jobs.renamed))
    soon = jobs.note.using(wait=6).enqueue("soon")

    done = migrate(site.adapter, target, pattern="shop.*")
    assert (done.moved.total(), done.left.total(), done.complete) == (600, 601, True)
    assert {each.job for each in waiting(target)} == {"shop.renamed"}
    site.start()
    [late] = site.wait("soon")
    site.wait(599)
    assert [mark for mark in site.marks() if mark != "soon"] == list(range(600))
    assert late.at >= soon.run_at.timestamp()


@pytest.mark.parametrize(("name", "moment"), [*((name, "before") for name in ONE_OF_EACH_KIND), ("rq+redis", "after")])
def test_a_killed_migration_loses_nothing(hasty, make_site, name, moment):
    site = make_site(name)
    target, sent = elsewhere(site), notes(1300)
    site.adapter.send(sent)
    (site.folder / "doomed.py").write_text(f"""
import os, signal
from unijob_engine.sqlite.engine import SqliteEngine
send, sends = SqliteEngine.send, []
def dying(self, envelopes):
    sends.append(1)
    if len(sends) < 2 or {moment == "after"}:
        send(self, envelopes)
    if len(sends) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
SqliteEngine.send = dying
""")
    app = site.environment()["UNIJOB_APP"]
    arguments = ["migrate", "--from", "default", "--to", target.name]
    site.command(*arguments, UNIJOB_APP=f"{app},doomed", code=-signal.SIGKILL)
    site.until(lambda: site.counts().ready == 800)

    assert "Moved 800, and left 0." in site.command(*arguments).stdout
    arrived = waiting(target)
    assert (list(dict.fromkeys(arrived)), len(arrived)) == (sent, 1800 if moment == "after" else 1300)


@pytest.mark.parametrize("name", ["huey+sqlite", "huey+redis"])
def test_a_worker_takes_back_what_an_abandoned_migration_set_aside(make_site, name, monkeypatch):
    site = make_site(name)
    site.adapter.send(notes(3))
    for shelf in ("unijob_engine.redis.cursor", "unijob_engine.sqlite.cursor"):
        monkeypatch.setattr(f"{shelf}.ASIDE", 0)
    for shelf in ("unijob_engine.redis.cursor.RedisCursor", "unijob_engine.sqlite.cursor.SqlCursor"):
        monkeypatch.setattr(f"{shelf}.drop", lambda self, handles: None)
    migrate(site.adapter, elsewhere(site))
    site.drain()
    assert site.marks() == [0, 1, 2]


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND[:3])
def test_beside_workers_and_producers_each_job_runs_or_moves_once(make_site, name):
    site = make_site(name)
    target, done = elsewhere(site), threading.Event()
    sent = notes(3000)
    site.adapter.send(sent)

    def produce():
        while not done.wait(0.005):
            sent.append(jobs.note.enqueue("more"))

    worker, producer = site.start("-c", "2"), threading.Thread(target=produce)
    site.wait(5)
    producer.start()
    try:
        assert migrate(site.adapter, target).moved
    finally:
        done.set()
        producer.join()
    worker.stop()
    migrate(site.adapter, target)
    assert Counter(each.id for each in [*site.entries(), *waiting(target)]) == Counter(each.id for each in sent)


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_when_the_target_is_down_everything_stays(make_site, name):
    source, sent = make_site(name).adapter, notes(3)
    source.send(sent)
    with pytest.raises(BrokerError):
        migrate(source, open_url(f"rq+redis://127.0.0.1:{free_port()}", None))
    wait_for(lambda: waiting(source) == sent)


@pytest.mark.parametrize("name", ["huey+sqlite", "rq+redis", "attached-huey+redis", "attached-huey+sqlite"])
def test_parked_jobs_are_met_in_pages_oldest_first_and_once(make_site, name, monkeypatch):
    monkeypatch.setattr("unijob_engine.parking._HELD", 70)
    adapter, met = make_site(name).adapter, []
    parked = [Parked.of(each, Failure("ValueError", "no")) for each in notes(200)]
    for each in parked:
        adapter.park(each)

    def fail_again(each):
        met.append(each)
        adapter.park(each)
        return len(met) % 2 == 0

    adapter.sweep_parked(fail_again)
    assert (met, adapter.counts(["default"])["default"].failed) == (parked, 300)


def test_a_job_that_the_target_cannot_honour_stays_and_is_reported(make_site):
    site = make_site("attached-dramatiq+redis")
    source = elsewhere(site)
    source.send([*notes(1), *notes(2, priority=0), *notes(1, queue="spare")])

    done = site.command("migrate", "--from", source.name, "--to", "default", "-q", "default", code=1)
    assert [line.split()[:5] for line in done.stdout.splitlines()[1:3]] == [
        ["default", "unijob_contract.jobs.note", "ready", *counts] for counts in ("10", "02")
    ]
    assert "cannot honour the option priority" in done.stdout
    assert [each.priority for each in waiting(source)] == [0, 0, 5]


def test_encrypted_jobs_move_without_the_keys(make_site):
    site, keys = make_site("huey+sqlite"), [Fernet.generate_key().decode()]
    site.configure(keys=keys, backends={"new": elsewhere(site).name}, overrides={})
    jobs.note.enqueue("secret")
    bare = json.dumps(site.options | {"keys": []})
    report = json.loads(site.command("migrate", "--from", "default", "--to", "new", "--json", TEST_OPTIONS=bare).stdout)

    assert ([each["count"] for each in report["moved"]], report["left"], report["held"]) == ([1], [], {})
    site.drain("--backend", "new")
    assert site.marks() == ["secret"]


@pytest.mark.parametrize("name", ["huey+sqlite", "rq+redis", "dramatiq+amqp"])
def test_the_same_backend_twice_is_refused_however_it_is_spelt(make_site, name):
    site = make_site(name)
    again = site.url.replace("127.0.0.1", "localhost").removesuffix("/0").replace(f"{site.folder}/", "")
    assert again != site.url
    assert "the same backend" in site.command("migrate", "--from", "default", "--to", again, code=1).stderr


def test_a_signal_ends_it_between_batches_and_repeats_nothing(make_site):
    site = make_site("huey+sqlite")
    site.adapter.send(notes(1300))
    (site.folder / "signalled.py").write_text("""
import signal
from unijob_engine.sqlite.engine import SqliteEngine
send = SqliteEngine.send
SqliteEngine.send = lambda *given: send(*given) or signal.raise_signal(signal.SIGTERM)
""")
    app, target = site.environment()["UNIJOB_APP"], elsewhere(site)
    done = site.command("migrate", "--from", "default", "--to", target.name, UNIJOB_APP=f"{app},signalled", code=1)
    assert ("Moved 500." in done.stdout, len(waiting(target)), site.counts().ready) == (True, 500, 800)
