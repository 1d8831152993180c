"""What a host adds to a job's message at the call stays with that job, whoever sends it on."""

import base64
import json

import dramatiq
import pytest
from celery import Celery, Task, signals
from cryptography.fernet import Fernet
from dramatiq.brokers.stub import StubBroker
from sqlalchemy import create_engine, text
from sqlalchemy.orm import sessionmaker

import unijob
import unijob.contrib.sqlalchemy
from support import tenants
from support.tenants import tenant
from unijob_celery import CeleryAdapter
from unijob_contract import journal
from unijob_contract.waiting import wait_for
from unijob_dramatiq import DramatiqAdapter


@pytest.fixture
def make_tenants_site(make_site, own_hooks):
    undo = []

    def make(name, **options):
        site = make_site(name, app="support.tenants", **options)
        undo.append(tenants.install(site.host))
        tenants.published.clear()
        return site

    yield make
    for each in undo:
        each()


def ran_as():
    """The tenants that each mark has run as."""
    found = {}
    for entry in journal.read():
        found.setdefault(entry.mark, []).append(entry.tenant)
    return found


def start(site, threads=3):
    flags = ["-P", "threads", "--without-mingle", "--without-gossip"] if site.backend == "celery" else []
    return site.launch([*site.host.command(["default"], threads), *flags], TEST_TENANTS_HOST=site.module)


def as_released(site, job, mark, name):
    """Send the message of 0.3.0, whose header is not in the envelope as well."""
    envelope = job.prepare(mark).envelope().dumps()
    if site.backend == "celery":
        site.host.app.send_task("unijob.run", [envelope], headers={"tenant": name})
    else:
        options = {"unijob": envelope, "tenant": name}
        site.host.broker.enqueue(dramatiq.Message("default", "unijob.run", (job.name,), {}, options))


@pytest.mark.parametrize("name", ["attached-celery+redis", "attached-dramatiq+redis"])
def test_a_job_runs_as_its_callers_tenant_whoever_sends_it_on(make_tenants_site, name):
    site = make_tenants_site(name)
    engine = create_engine(f"sqlite:///{site.folder}/app.db")
    unijob.contrib.sqlalchemy.install(maker := sessionmaker(engine))
    expected = {}
    for each in ("a", "b", 0, None):
        with tenant(each):
            tenants.limited.enqueue(f"limit {each}")
            tenants.paced.enqueue(f"rate {each}")
        expected |= {f"limit {each}": [each], f"rate {each}": [each]}

    def for_each_tenant():
        for each in "cd":
            with tenant(each):
                yield tenants.plain.prepare(f"bulk {each}")

    unijob.enqueue_all(for_each_tenant())
    with maker() as session:
        session.execute(text("create table orders (id integer)"))
        session.execute(text("insert into orders values (1)"))
        with tenant("e"):
            tenants.plain.enqueue("commit")
        with tenant("committer"):
            session.commit()
    engine.dispose()
    with tenant("f"):
        unijob.chain(tenants.plain.prepare("first"), tenants.plain.prepare("second")).enqueue()
    with tenant("g"):
        tenants.failing.enqueue("fails")
    expected |= {"bulk c": ["c"], "bulk d": ["d"], "commit": ["e"], "first": ["f"], "second": ["f"]}
    assert len(tenants.published) == 14  # once for each call
    as_released(site, tenants.failing, "older", "h")

    start(site)
    site.until(lambda: len(site.parked()) == 2 and expected.keys() <= ran_as().keys())
    unijob.pause("default")
    site.command("failed", "retry", "--all")
    unijob.resume("default")
    site.wait("fails", 4), site.wait("older", 4)
    assert ran_as() == expected | {"fails": ["g"] * 4, "older": ["h"] * 4}


def test_migrate_keeps_the_headers(make_tenants_site):
    from unijob._admin.migrate import Migration

    site = make_tenants_site("attached-celery+redis", tuning={})
    with tenant("a"):
        tenants.plain.enqueue("job")
    as_released(site, tenants.plain, "older", "b")
    site.host.app.send_task(tenants.plain.name, ["native"], headers={"tenant": "c"})
    target = Celery(set_as_current=False, broker=site.url)
    target.conf.task_default_queue = "moved"

    Migration(site.adapter, CeleryAdapter(target), ["default"], native=True).run(site.adapter.counts(["default"]))
    with site.server.client() as client:
        client.select(1)
        moved = [json.loads(message)["headers"].get("tenant") for message in client.lrange("moved", 0, -1)]
    assert moved == ["c", "b", "a"]


def test_another_dramatiq_broker_keeps_the_options(tmp_path):
    broker = StubBroker()
    broker.add_middleware(tenants.Tenants())
    unijob.configure(DramatiqAdapter(broker), store=f"sqlite:///{tmp_path}/store.db")
    for each in ("a", "b", None):
        with tenant(each):
            tenants.limited.enqueue(str(each))
    worker = dramatiq.Worker(broker, worker_timeout=50)
    worker.start()
    try:
        wait_for(lambda: len(journal.marks()) == 3, 20)
    finally:
        worker.stop()
    assert ran_as() == {"a": ["a"], "b": ["b"], "None": [None]}


def test_celery_hears_of_a_publish_only_once_the_job_is_written(make_site):
    site = make_site("attached-celery+redis", tuning={"conf": {"task_send_sent_event": True}})
    ready = []

    def note(**details):
        ready.append(site.counts().ready)

    with site.server.client() as client, client.pubsub(ignore_subscribe_messages=True) as events:
        events.psubscribe("*celeryev*")
        signals.after_task_publish.connect(note)
        try:
            sent = tenants.plain.enqueue("job")
        finally:
            signals.after_task_publish.disconnect(note)
        event = json.loads(site.until(events.get_message)["data"])
    assert ready == [1]
    assert event["properties"]["delivery_info"]["routing_key"] == "task.sent"
    assert json.loads(base64.b64decode(event["body"]))["uuid"] == sent.id


def test_a_task_class_that_publishes_later_loses_no_job_and_sends_none_twice(make_site):
    later = []

    class AfterCommit(Task):
        def apply_async(self, *args, **options):
            later.append(lambda: Task.apply_async(self, *args, **options))

    site = make_site("attached-celery+redis", tuning={})
    unijob.configure(CeleryAdapter(Celery(set_as_current=False, broker=site.url, task_cls=AfterCommit)))
    tenants.plain.enqueue("job")
    assert site.counts().ready == 1
    later.pop()()
    assert site.counts().ready == 1


@pytest.mark.parametrize("name", ["attached-celery+redis", "attached-dramatiq+redis"])
def test_with_keys_the_hosts_code_sees_no_arguments(make_site, name):
    class Spy(dramatiq.Middleware):
        def before_enqueue(self, broker, message, delay):
            seen.append(message.options["unijob"])

    def spy(body, **details):
        seen.append(body[0][0])

    site, seen = make_site(name), []
    site.configure(keys=[Fernet.generate_key().decode()])
    if site.backend == "dramatiq":
        site.host.broker.add_middleware(Spy())
    signals.before_task_publish.connect(spy)
    try:
        tenants.plain.enqueue("hunter2")
    finally:
        signals.before_task_publish.disconnect(spy)
    [payload] = seen
    assert "hunter2" not in payload
