"""What the Procrastinate adapter does about its database: the schema, connections, rights and what is stored."""

import multiprocessing
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import procrastinate
import psycopg
import pytest
from procrastinate.jobs import Job
from procrastinate.schema import SchemaManager

import unijob
import unijob.dashboard
from support.servers import PASSWORD, PgBouncer
from unijob._config.adapters import open_url
from unijob.adapter import Counts, Envelope, Failure, Parked
from unijob.errors import BrokerError, ConfigurationError, SendRefused
from unijob_contract import jobs
from unijob_contract.deployment import Deployment
from unijob_contract.waiting import wait_for
from unijob_procrastinate import connections, holdings
from unijob_procrastinate.holdings import Holdings

DEFAULT = ["unijob.:default"]


@pytest.fixture(scope="module")
def shared_url(server):
    return server("postgresql").new_database()


@pytest.fixture
def url(shared_url):
    """An empty database. Emptying one is much quicker than making one."""
    with psycopg.connect(shared_url, autocommit=True) as db:
        db.execute("drop schema if exists unijob, public cascade; create schema public")
        db.execute(f"alter database {db.info.dbname} reset all")
    return shared_url


@pytest.fixture
def db(url):
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def adapter(url):
    return adapter_for(url)


def adapter_for(url, prefix=None):
    return open_url(f"procrastinate+{url}", prefix)


def job(mark="", **options):
    return jobs.note.using(**options).prepare(mark).envelope()


def failed(envelope):
    return Parked.of(envelope, Failure("ValueError", "it went wrong"))


def ids(messages):
    return [Envelope.loads(each.content).id for each in messages]


def counts(adapter):
    return adapter.counts(["default"])["default"]


def one(db, query):
    return db.execute(query).fetchone()[0]


def test_many_processes_make_the_schema_at_once_and_a_reader_makes_none(url, db, adapter):
    assert counts(adapter) == Counts(0, 0, 0, 0)
    assert "no schema unijob yet" in adapter.verdict(["default"]).note
    assert adapter.parked_page("", 10) == ([], "")
    adapter.sweep_waiting(["default"], pytest.fail, pytest.fail)
    assert one(db, "select to_regnamespace('unijob')") is None

    db.execute(f"alter database {db.info.dbname} set default_transaction_isolation = 'repeatable read'")
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda _: adapter_for(url).send([job()]), range(6)))
    assert counts(adapter).ready == 6

    db.execute("drop schema unijob cascade")
    adapter.send([job()])
    assert counts(adapter).ready == 1


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_connection_is_reused_outlives_a_forked_child_and_is_replaced_once_closed(db, adapter):
    ours = "from pg_stat_activity where application_name = 'unijob' and datname = current_database()"
    db.execute(f"select pg_terminate_backend(pid, 10000) {ours}")  # those of earlier tests
    adapter.send([job()])
    [backend] = one(db, f"select array_agg(pid) {ours}")
    child = multiprocessing.get_context("fork").Process(target=adapter.send, args=([job()],))
    child.start()
    child.join(30)
    with adapter._database.connection() as reused:
        assert one(reused, "select pg_backend_pid()") == backend

    db.execute(f"select pg_terminate_backend(pid, 10000) {ours}")
    adapter.send([job()])
    assert counts(adapter).ready == 3


def test_a_send_that_waits_for_a_lock_fails_and_never_takes_effect(db, adapter, monkeypatch):
    adapter.send([job()])
    monkeypatch.setattr(connections, "_LONGEST_SILENCE", 0.3)
    monkeypatch.setattr(connections, "_WAIT_FOR_A_CANCEL", 10)
    with db.transaction():
        db.execute("lock table unijob.procrastinate_jobs")
        with pytest.raises(BrokerError, match="no answer within"):
            adapter.send([job()])
        wait_for(lambda: not one(db, "select count(*) from pg_locks where not granted"), 10)
    monkeypatch.undo()
    assert counts(adapter).ready == 1


def test_the_applications_own_procrastinate_worker_never_sees_these_jobs(url, adapter):
    adapter.send([job()])
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url, min_size=1))
    with app.open():
        app.schema_manager.apply_schema()
    app.run_worker(wait=False, delete_jobs="always", install_signal_handlers=False)
    assert counts(adapter).ready == 1


def test_the_jobs_of_the_earlier_example_package_are_taken_over(db, adapter):
    """These are the rows that it wrote, up to 0.3.0."""
    ready, urgent, delayed, running, parked = job(), job(priority=1), job(wait=600), job(), failed(job())
    db.execute(SchemaManager.get_schema())
    db.execute("create table unijob_failed (id bigserial primary key, queue_name text, record bytea)")
    db.execute("insert into unijob_failed (queue_name, record) values ('unijob.:default', %s)", [parked.dumps()])
    rows = [
        Job(
            queue="unijob.:default",
            task_name="unijob.run",
            task_kwargs={"job": each.job, "id": each.id, "envelope": each.dumps()},
            priority=9 - each.priority,
            scheduled_at=each.run_at,
            lock=None,
            queueing_lock=None,
        )
        for each in (ready, urgent, delayed, running)
    ]
    native = Job(queue="default", task_name="shop.task", lock=None, queueing_lock=None)
    manager = procrastinate.App(connector=procrastinate.SyncPsycopgConnector()).job_manager
    manager.batch_defer_jobs([*rows, native], connection=db)
    db.execute("update procrastinate_jobs set status = 'doing' where args->>'id' = %s", [running.id])

    assert counts(adapter) == Counts(ready=3, delayed=1, running=0, failed=1)
    assert adapter.queues() == ["default"]
    worker = Holdings(adapter._database, DEFAULT)
    taken = [worker.fetch(DEFAULT) for _ in range(3)]
    assert [(Envelope.loads(each.payload), each.crashes) for each in taken] == [(urgent, 0), (ready, 0), (running, 1)]
    assert worker.fetch(DEFAULT) is None
    found = []
    adapter.find_parked(parked.id, found.append)
    assert found == [parked]
    assert one(db, "select array_agg(task_name) from procrastinate_jobs") == ["shop.task"]


def test_long_names_are_kept_apart_and_listed_whole(url):
    queues, prefix = ["q" * 99 + "a", "q" * 99 + "b", "short"], "p" * 30
    adapter, other = adapter_for(url, prefix), adapter_for(url, prefix + "2")
    adapter.send([job().replace(queue=queue) for queue in queues])
    other.send([job()])
    assert sorted(adapter.queues()) == queues
    assert [each.ready for each in adapter.counts(queues).values()] == [1, 1, 1]
    assert adapter.prefixes() == [prefix, prefix + "2"]
    adapter.destroy()
    assert adapter.queues() == []
    assert other.queues() == ["default"]


def test_waiting_jobs_are_read_in_order_and_moved_or_kept_whole(adapter):
    many = [job(number) for number in range(600)]
    urgent, later, soon, first, second = job(priority=0), job(wait=900), job(wait=600), job(), job()
    adapter.send([*many, urgent, later, soon])
    for each in (second, first):
        adapter.resend([each], front=True)
    assert ids(adapter.browse("default", delayed=False)) == [each.id for each in (urgent, first, second, *many)]
    assert ids(adapter.browse("default", delayed=True)) == [soon.id, later.id]
    assert many[0].id in ids(adapter.heads("default"))

    def choose(waiting):
        envelope = Envelope.loads(waiting.content)
        return None if envelope.id == later.id else envelope

    def fail(envelopes):
        taken = Holdings(adapter._database, DEFAULT).fetch(DEFAULT)
        assert Envelope.loads(taken.payload) == urgent  # it is on the next page
        assert Envelope.loads(Holdings(adapter._database, DEFAULT).fetch(DEFAULT).payload) not in envelopes
        raise BrokerError("The target is down.")

    with pytest.raises(BrokerError, match="target is down"):
        adapter.sweep_waiting(["default"], choose, fail)
    assert counts(adapter) == Counts(ready=601, delayed=2, running=2, failed=0)
    moved = []
    adapter.sweep_waiting(["default"], choose, moved.extend)
    assert moved == [first, second, *many[:498], *many[499:], soon]
    assert counts(adapter) == Counts(ready=0, delayed=1, running=2, failed=0)


def test_pages_of_failed_jobs_stay_valid_while_records_go(adapter):
    records = [failed(job()) for _ in range(55)]
    for record in records:
        adapter.park(record)
    page, after = adapter.parked_page("", 30)
    assert page == records[:24:-1]
    adapter.find_parked(page[-1].id, lambda parked: True)
    adapter.find_parked("\0", pytest.fail)
    assert adapter.parked_page(after, 30) == (records[24::-1], "")

    adapter.sweep_parked(lambda parked: adapter.park(parked) or True)  # each fails again at once
    assert counts(adapter).failed == 54


def test_a_job_that_the_database_cannot_store_is_refused_alone(server):
    adapter = adapter_for(server("postgresql").new_database("encoding 'LATIN1' locale 'C' template template0"))
    good, bad = job("é"), job("hunter2 ☃")
    with pytest.raises(SendRefused, match="UTF8") as caught:
        adapter.send([good, bad, job()])
    assert (caught.value.confirmed, caught.value.refused, caught.value.for_good) == ({good.id}, {bad.id}, True)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_silent_workers_job_comes_back_counted_but_not_when_all_were_silent(db, adapter, monkeypatch):
    monkeypatch.setattr(holdings, "_GRACE", 1e-6)
    adapter.send([job()])
    holder, other = (Holdings(adapter._database, DEFAULT) for _ in range(2))
    taken = holder.fetch(DEFAULT)
    silence = "update unijob.procrastinate_workers set last_heartbeat = now() - interval '1 minute'"

    db.execute(silence)
    for worker in (other, holder, other):
        worker.keep()
    assert counts(adapter).running == 1

    db.execute(silence)
    other.keep()
    other.keep()
    again = other.fetch(DEFAULT)
    assert (again.payload, again.crashes) == (taken.payload, 1)
    holder.give_back(taken)  # it is no longer its own
    holder.fetch([], finished=taken)
    assert counts(adapter).running == 1
    other.give_back(again)
    assert other.fetch(DEFAULT).crashes == 1


def test_a_lost_answer_strands_no_job_and_repeats_none(adapter, monkeypatch):
    adapter.send([job(), job()])
    worker, write = Holdings(adapter._database, DEFAULT), adapter._database.write
    finished = worker.fetch(DEFAULT)

    def unanswered(*statement):
        write(*statement)
        raise BrokerError("no answer")

    def unheard(*statement):
        raise BrokerError("no connection")

    for failure, done in ((unanswered, None), (unheard, finished)):
        with monkeypatch.context() as patch, suppress(BrokerError):
            patch.setattr(adapter._database, "write", failure)
            worker.fetch(DEFAULT, done)
    assert counts(adapter).running == 2
    worker.keep()
    worker.keep()
    assert counts(adapter) == Counts(ready=1, delayed=0, running=0, failed=0)
    assert worker.fetch(DEFAULT).crashes == 0


def test_a_fetch_reads_no_more_beside_other_jobs_and_with_stale_statistics(db, adapter):
    adapter.send([job()])
    Holdings(adapter._database, DEFAULT).keep()
    db.execute("vacuum analyze")
    adapter.send([job().replace(queue="other")] * 1000 + [job(wait=600, priority=0)] * 1000 + [job()] * 1000)
    worker = one(db, "select id from unijob.procrastinate_workers")
    read = "select seq_tup_read + idx_tup_fetch from pg_stat_xact_user_tables where relname = 'procrastinate_jobs'"
    with db.transaction():
        for _ in range(10):  # PostgreSQL settles on a plan after five calls
            db.execute("select unijob.unijob_finish_and_fetch_v1(%s, null, %s)", [worker, DEFAULT])
            db.execute("select unijob.unijob_promote_and_look_v1(%s, now(), 10)", [DEFAULT])
        assert one(db, read) < 200
    assert counts(adapter).running == 10


def test_check_names_each_grant_that_a_role_needs_and_the_risks(url, db, adapter):
    role = db.info.dbname
    db.execute(f"create role {role} login password '{PASSWORD}'")
    limited = adapter_for(url.replace("tests:", f"{role}:"))
    assert f"create schema unijob authorization {role}" in limited.missing_rights(["default"])[0]
    adapter.send([job()])
    for expected in (1, 2):
        missing = limited.missing_rights(["default"])
        assert len(missing) == expected
        for sentence in missing:
            db.execute(sentence.rpartition("run: ")[2])
    assert limited.missing_rights(["default"]) == []

    limited.resend([job()], front=True)
    limited.park(failed(job()))
    worker = Holdings(limited._database, DEFAULT)
    worker.fetch([], finished=worker.fetch(DEFAULT))
    worker.leave()
    assert counts(limited) == Counts(ready=1, delayed=0, running=0, failed=1)
    assert ["fsync = off" in risk for risk in adapter.risks(["default"])] == [True]  # as the tests' server runs


@pytest.mark.parametrize("location", ["u:hunter2@127.0.0.1:1/db?pool=5", "127.0.0.1:1/db?password=hunter2%zz"])
def test_a_url_that_libpq_cannot_read_is_refused_without_its_password(location):
    with pytest.raises(ConfigurationError, match="libpq's parameters") as caught:
        adapter_for(f"postgresql://{location}")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_other_spellings_of_a_url_mean_the_same_database(url, adapter):
    pasted = url.replace("%40", "@").replace("postgresql:", "postgres:").replace("127.0.0.1", "localhost")
    adapter_for(pasted).send([job()])
    assert counts(adapter).ready == 1
    assert adapter_for(pasted).place() == adapter.place()
    assert adapter_for(url, "other").place() != adapter.place()


def test_the_commands_and_the_dashboard_behind_pgbouncer(server, tmp_path):
    if not PgBouncer.program:
        pytest.skip("needs pgbouncer")
    with PgBouncer(server("postgresql")) as bouncer:
        site = Deployment(f"procrastinate+{bouncer.url}", tmp_path)
        try:
            site.command("pause", "mail")
            paused, parked = jobs.mail.enqueue("paused"), jobs.fails.enqueue("fails")
            worker = site.start_idle()
            site.until(site.parked)
            assert paused.id in site.command("jobs", "--json").stdout
            dashboard = unijob.dashboard.wsgi(authorize=lambda environ: True).test_client()
            assert "mail" in dashboard.get("/").text
            assert paused.job in dashboard.get("/jobs/ready?queue=mail").text
            assert parked.job in dashboard.get("/jobs/failed").text
            worker.stop()
            assert site.entries("paused") == []
            assert "Check the URL" not in worker.log

            target = f"huey+sqlite:///{tmp_path}/target.db"
            site.command("migrate", "--from", site.url, "--to", target)
            assert open_url(target, site.prefix).counts(["mail"])["mail"].ready == 1
            assert site.adapter.queues() == []
        finally:
            site.close()


def test_a_short_chaos_run_loses_nothing(server):
    from chaos import Plan, measure

    server("postgresql")  # skips without the program
    result = measure("procrastinate+postgresql", "URL", Plan(jobs=100, kills=3, restarts=1, faults=False))
    assert (result["lost"], result["stranded"], result["rolled_back_but_run"]) == (0, 0, 0), result
    assert result["breaches"] == []
    assert result["cut_off"] > 0
    assert result["recovery"] < 45  # 30 s, and the server's restart
