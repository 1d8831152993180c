import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest
from cryptography.fernet import Fernet
from sqlalchemy import create_engine, text

import unijob
from support.servers import Redis
from unijob_contract import journal

PRELUDE = """
import importlib, os, signal, time, unijob
for module in os.environ["UNIJOB_APP"].split(","):
    app = importlib.import_module(module)
from store import jobs as stored
from unijob._config.settings import settings
from unijob_contract import jobs, journal

def die(*given):
    os.kill(os.getpid(), signal.SIGKILL)

app.set_up()
"""
KILLED = -signal.SIGKILL

both = pytest.mark.parametrize("framework", ["django", "sqlalchemy"])
everywhere = pytest.mark.parametrize("database", ["sqlite", "postgresql"])


@pytest.fixture
def project(hasty, make_site, server, monkeypatch, tmp_path):
    engines = []

    def make(framework, database="sqlite", name="huey+sqlite", url=None):
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("outbox_apps")), prepend=os.pathsep)
        url = url or f"sqlite:///{tmp_path}/app.db"
        if database == "postgresql":
            url = server("postgresql").url.replace("postgresql", "postgresql+psycopg", 1)
        monkeypatch.setenv("DATABASE", url)
        engines.append(engine := create_engine(url, isolation_level="AUTOCOMMIT"))
        site = make_site(name, app="store.jobs")
        environment = site.environment
        site.environment = lambda **more: environment(
            UNIJOB_APP=f"{environment()['UNIJOB_APP']},on_{framework}", **more
        )

        def sql(query):
            with engine.connect() as connection:
                result = connection.execute(text(query))
                return result.scalars().all() if result.returns_rows else None

        def launch(code):
            return site.launch([sys.executable, "-c", PRELUDE + textwrap.dedent(code)])

        def produce(code, exits=0):
            producer = launch(code)
            assert producer.wait() == exits, producer.log
            return producer.log

        site.sql, site.producer, site.produce = sql, launch, produce
        site.rows = lambda: sql("select envelope from unijob_outbox order by id")
        for table in ("unijob_outbox", "django_migrations"):
            sql(f"drop table if exists {table}")
        return site

    yield make
    for engine in engines:
        engine.dispose()


@both
@everywhere
def test_a_kill_at_any_gap_loses_no_committed_job_and_sends_no_other(project, framework, database):
    site = project(framework, database)
    site.produce(
        """
        with app.atomic():
            jobs.note.enqueue("no crash")
        with app.atomic():
            jobs.note.enqueue("before the commit")
            die()
        """,
        KILLED,
    )
    assert (site.rows(), site.counts().ready) == ([], 1)
    site.produce(
        """
        with app.atomic(before_the_send=die):
            unijob.enqueue_all(jobs.note.prepare("bulk") for _ in range(450))
            jobs.note.using(wait=1).enqueue("delayed")
            with app.savepoint():
                jobs.note.enqueue("kept")
            try:
                with app.savepoint():
                    jobs.note.enqueue("undone")
                    raise KeyError
            except KeyError:
                pass
        """,
        KILLED,
    )
    site.produce(
        """
        unijob.after_enqueue(die)
        with app.atomic():
            stored.single.using(wait=6).enqueue("before the delete")
        """,
        KILLED,
    )
    [delayed] = [each for each in map(unijob.Envelope.loads, site.rows()) if b"delayed" in bytes(each.arguments)]
    assert (delayed.run_at - delayed.enqueued_at).total_seconds() == 1
    found = site.report("status")["backends"]["default"]
    assert (found["outbox"], found["drained"]) == (453, False)

    site.start()
    site.start()
    twice = site.wait("before the delete", 2)  # its own first copy is no conflict
    site.wait("bulk", 450)
    site.until(lambda: site.entries("delayed") and site.entries("kept") and not site.rows())
    others = sorted(mark for mark in site.marks() if mark != "bulk")
    assert others == ["before the delete", "before the delete", "delayed", "kept", "no crash"]
    assert (len(site.entries("bulk")), twice[0].id) == (450, twice[1].id)


@both
def test_slow_transactions_lose_and_duplicate_nothing(project, framework):
    site = project(framework, "postgresql")
    site.produce("")
    site.start()
    lower = site.producer("""
        with app.atomic(before_the_send=die):
            jobs.note.enqueue("lower id")
            journal.write_outside("open")
            journal.pass_gate()
    """)
    long = site.producer("""
        with app.atomic(before_the_send=lambda: journal.pass_gate("callback")):
            jobs.note.enqueue("slow callback")
        with app.atomic():
            jobs.note.enqueue("long")
            journal.pass_gate()
    """)
    site.wait("open")
    site.produce("with app.atomic(before_the_send=die): jobs.note.enqueue('higher id')", KILLED)
    site.wait("higher id")
    site.wait("slow callback")
    journal.open_gate("callback")
    journal.open_gate()
    assert (lower.wait(), long.wait()) == (KILLED, 0), long.log
    site.wait("lower id")
    site.until(lambda: not site.rows())
    assert sorted(site.marks()) == ["higher id", "long", "lower id", "open", "slow callback"]


@both
def test_a_frozen_broker_stalls_one_commit_and_fails_none(project, framework, tmp_path):
    site = project(framework, name="huey+redis")
    with Redis(tmp_path / "own") as own:
        site.url = f"huey+{own.url}"
        site.configure()
        site.produce("")
        site.start_idle()
        with own.frozen():
            producer = site.producer("""
                for size in (3000, 1, 1, 1, 1, 1, 1):
                    began = time.monotonic()
                    with app.atomic():
                        unijob.enqueue_all(jobs.note.prepare("waited") for _ in range(size))
                    journal.write_outside("commit", took=time.monotonic() - began)
                journal.pass_gate()
                heard = []
                unijob.subscribe(lambda event: heard.append(event.name))
                while "enqueued" not in heard:  # it learns that the broker is back
                    with app.atomic():
                        jobs.note.enqueue("afterwards")
                    time.sleep(0.2)
            """)
            first, *others = (each.took for each in site.wait("commit", 7))
            site.until(lambda: "Relaying the outbox failed" in site.workers[1].log)
        assert (first < 10, max(others) < 2) == (True, True), (first, others)
        journal.open_gate()
        assert producer.wait() == 0, producer.log
        site.until(lambda: len({run.id for run in site.entries("waited")}) == 3006 and not site.rows(), 100)


@pytest.mark.parametrize(
    ("framework", "name"),
    [
        ("django", "celery+amqp"),
        ("django", "rq+redis"),
        ("sqlalchemy", "dramatiq+redis"),
        ("sqlalchemy", "huey+sqlite"),
    ],
)
def test_a_stock_worker_is_a_relay(project, framework, name):
    site = project(framework, name=f"attached-{name}")
    site.produce("with app.atomic(before_the_send=die): jobs.note.enqueue('relayed')", KILLED)
    site.start(UNIJOB_PROBE=os.environ["UNIJOB_PROBE"].replace('["store.jobs"]', f'["store.jobs", "on_{framework}"]'))
    site.wait("relayed")


def test_keys_prefixes_a_bad_row_and_the_queues_own_file(project, tmp_path):
    site, keys = project("sqlalchemy", url=f"sqlite:///{tmp_path}/jobs.db"), [Fernet.generate_key().decode()]
    for prefix in ("theirs", "ours"):
        site.configure(queue_prefix=prefix, keys=keys)
        site.produce(
            f"""
            with app.atomic():
                app.execute("create table if not exists orders (id integer)")
                app.execute("insert into orders values (1)")
                jobs.note.enqueue("{prefix} at once")
            with app.atomic(before_the_send=die):
                jobs.note.enqueue("{prefix}", secret="hunter2")
            """,
            KILLED,
        )
    assert "hunter2" not in "".join(site.rows())
    site.sql("insert into unijob_outbox values ('0', 'ours', 'default', 'junk', null, null)")
    site.drain()
    assert (site.marks(), len(site.rows())) == (["ours at once", "ours"], 1)
    assert [each.payload for each in site.parked()] == [b"junk"]


@both
def test_a_replica_gets_no_row_and_of_two_transactions_the_last_has_it(project, framework):
    site = project(framework)
    site.produce("""
        unijob.after_enqueue(lambda envelope: journal.write_outside("sent"))
        with app.replica():
            jobs.note.enqueue("replica")
            assert not journal.read()
    """)
    site.produce("with app.replica(), app.atomic(before_the_send=die): jobs.note.enqueue('both')", KILLED)
    assert (site.counts().ready, site.report("status")["backends"]["default"]["outbox"]) == (1, 0)
    site.produce("with app.atomic(before_the_send=die), app.replica(): jobs.note.enqueue('last')", KILLED)
    assert len(site.rows()) == 1


def test_a_missing_table_names_the_command_and_rolls_back(project):
    site = project("django")
    site.produce("")
    site.sql("drop table unijob_outbox")
    site.sql("create table orders (id integer)")
    log = site.produce("with app.atomic(): app.execute('insert into orders values (1)'), jobs.note.enqueue(1)", 1)
    assert "Run: manage.py migrate unijob" in log.splitlines()[-1]
    assert (site.sql("select * from orders"), site.counts().ready) == ([], 0)
    assert "manage.py migrate unijob" in site.command("check", code=1).stdout
    assert "Cannot tell" in site.command("status").stdout
