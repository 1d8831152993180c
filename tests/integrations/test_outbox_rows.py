"""What a relay does with rows that are refused, unreadable or another service's."""

import time
from collections import Counter
from contextlib import suppress

import pytest
from click.testing import CliRunner
from sqlalchemy import create_engine, text
from sqlalchemy.orm import sessionmaker

import unijob
from support.recording import Recording
from support.servers import free_port
from unijob._admin.status import untaken_rows
from unijob._cli.main import main
from unijob._config.registry import Registry
from unijob._enqueue import commit
from unijob._enqueue.enqueue import enqueue
from unijob._enqueue.outbox import outboxes
from unijob._enqueue.prepared import Prepared
from unijob._features.relay import relay
from unijob._runtime import runtime
from unijob._timings import timings
from unijob.contrib.sqlalchemy import install
from unijob.errors import BrokerError, SendRefused
from unijob_contract import jobs


class Database:
    """An outbox whose rows a test can leave behind, and age."""

    def __init__(self, folder, monkeypatch):
        self.engine, self.monkeypatch = create_engine(f"sqlite:///{folder}/app.db"), monkeypatch
        self.Session = sessionmaker(self.engine)
        install(self.Session)
        [self.outbox] = outboxes()

    def leave(self, *prepared):
        """Commit jobs as a process does that dies before it sends them."""
        with self.monkeypatch.context() as patch:
            patch.setattr(commit, "send_committed", lambda jobs: None)
            with self.Session.begin():
                return [enqueue(each) if isinstance(each, Prepared) else each.enqueue() for each in prepared]

    def relay_after(self, leases=1):
        self.outbox.mark_seen()
        self.sql("update unijob_outbox set due = due - :seconds", seconds=leases * timings.lease)
        return relay(self.outbox)

    def count(self):
        return self.sql("select count(*) from unijob_outbox")[0]

    def sql(self, statement, **given):
        with self.engine.begin() as connection:
            result = connection.execute(text(statement), given)
            return result.scalars().all() if result.returns_rows else None


@pytest.fixture
def database(own_hooks, tmp_path, monkeypatch):
    database = Database(tmp_path, monkeypatch)
    yield database
    database.engine.dispose()


def broker(name="recording", kind=Recording, **settings):
    adapter = kind(priority=False)
    adapter.name = name
    unijob.configure(adapter, queues=["spare"], **settings)
    return adapter


def test_rows_that_a_full_queue_refuses_repeat_no_other_job(database, make_site):
    site = make_site("celery+amqp")
    full = site.adapter.topology.ready("spare")
    refused = [jobs.note.using(queue="spare").prepare("refused") for _ in range(100)]
    site.adapter.declare(["default", "spare"])
    policy = ["set_policy", site.prefix, f"^{full}$", '{"max-length": 0, "overflow": "reject-publish"}']
    site.server._control(*policy)
    with database.Session.begin():
        unijob.enqueue_all([*refused[:50], jobs.note.prepare("at its commit")])
    database.leave(*refused[50:], jobs.note.prepare("by the relay"))
    for _ in range(3):
        database.relay_after()
    assert site.counts().ready == 2
    assert database.count() == 100
    assert site.parked() == []


class Vague(Recording):
    """It takes what it can, and does not say which."""

    def send(self, envelopes):
        self.sent += [each for each in envelopes if each.queue != "spare"]
        if any(each.queue == "spare" for each in envelopes):
            raise BrokerError("refused")


def test_a_backend_that_does_not_say_what_it_took_repeats_a_job_once_at_most(database):
    adapter = broker(kind=Vague)
    refused = [jobs.note.using(queue="spare").prepare("refused") for _ in range(250)]
    sent = database.leave(*refused[:100], jobs.note.prepare("amid"), *refused[100:], jobs.note.prepare("behind"))
    for _ in range(5):
        with suppress(BrokerError):
            database.relay_after()
    copies = Counter(each.id for each in adapter.sent)
    assert copies.keys() == {sent[100].id, sent[-1].id}
    assert max(copies.values()) <= 2
    assert database.count() == 250
    assert adapter.parked == []


class Strict(Recording):
    """It stops at the first job that is too large."""

    def send(self, envelopes):
        for done, each in enumerate(envelopes):
            if len(each.arguments) > 100:
                confirmed = [before.id for before in envelopes[:done]]
                raise SendRefused("too large", refused=[each.id], confirmed=confirmed, for_good=True)
            self.sent.append(each)


def test_a_row_that_can_never_be_sent_is_parked(database):
    broker(backends={"old": Recording()}, overrides={"*": {"backend": "old"}})
    [urgent] = database.leave(jobs.note.using(priority=0).prepare("today's backend has no priorities"))
    adapter = broker(kind=Strict)
    first, large, last = database.leave(*map(jobs.note.prepare, ["first", "x" * 100, "last"]))
    database.sql("insert into unijob_outbox values ('0', '', 'removed', 'junk', null, null)")
    database.relay_after(6)
    assert adapter.sent == [first, last]
    assert {each.id for each in adapter.parked if each.job} == {urgent.id, large.id}
    assert [each.payload for each in adapter.parked if not each.job] == [b"junk"]
    assert database.count() == 0


def test_with_the_store_down_a_flow_holds_back_no_plain_job(database, tmp_path):
    adapter = broker(store=f"redis://127.0.0.1:{free_port()}")
    flow = unijob.chain(jobs.note.prepare(1), jobs.note.prepare(2))
    with database.Session.begin():
        flow.enqueue()
        at_its_commit = jobs.note.enqueue("plain")
    _, by_the_relay = database.leave(flow, jobs.note.prepare("plain"))
    database.relay_after()
    assert adapter.sent == [at_its_commit, by_the_relay]
    assert database.count() == 2
    adapter = broker(store=f"sqlite:///{tmp_path}/store.db")
    database.relay_after()
    assert [each.job for each in adapter.sent] == ["unijob.flow"] * 2


def test_two_services_on_one_database_send_their_own_rows(database, tmp_path, monkeypatch):
    store = f"sqlite:///{tmp_path}/store.db"
    shared = {jobs.note.name: runtime[Registry].jobs[jobs.note.name]}
    monkeypatch.setattr(runtime[Registry], "jobs", {})
    charge = unijob.job(lambda: None, name="billing.charge")
    billings_jobs = runtime[Registry].jobs = runtime[Registry].jobs | shared
    broker("billing's", store=store)
    own, common, _ = database.leave(charge.prepare(), jobs.note.prepare(1), unijob.chain(charge.prepare()))

    runtime[Registry].jobs = shared
    shops = broker("the shop's", store=store)
    database.relay_after(2)
    assert shops.sent == []
    assert untaken_rows() == {}

    # Billing's worker is there, and its broker is down for long.
    for _ in range(4):
        runtime[Registry].jobs = billings_jobs
        broker("billing's", store=store).send = down
        with pytest.raises(BrokerError):
            database.relay_after(2)
        runtime[Registry].jobs = shared
        shops = broker("the shop's", store=store)
        database.relay_after(2)
        assert shops.sent == []

    # Now it is gone. Only the job that both declare can be the shop's, written before its broker moved.
    database.relay_after(6)
    assert shops.sent == [common]
    assert untaken_rows() == {"billing.charge": 1, "unijob.flow": 1}
    unijob.configure(f"huey+sqlite:///{tmp_path}/jobs.db")
    assert "taken by no worker: 1 of billing.charge, 1 of unijob.flow" in CliRunner().invoke(main, "status").output

    runtime[Registry].jobs = billings_jobs
    moved = broker("billing's new one", store=store)
    database.relay_after()
    assert {each.job for each in moved.sent} == {own.job, "unijob.flow"}
    assert database.count() == 0


def down(envelopes):
    raise BrokerError("down")


def test_a_row_as_0_3_0_wrote_it_is_sent_by_any_relay(database):
    adapter = broker()
    envelope = jobs.note.prepare("old").envelope().replace(job="not.declared.here")
    database.outbox.counts()
    insert = "insert into unijob_outbox (id, prefix, backend, envelope) values (:id, '', 'default', :envelope)"
    database.sql(insert, id=f"{time.time_ns():032x}", envelope=envelope.dumps())
    database.relay_after()
    assert adapter.sent == [envelope]
