import asyncio
import gc
import threading
import traceback

import pytest
from sqlalchemy import MetaData, create_engine, event, select, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

import unijob
from integrations.models import Base, Order, ship, ship_async
from support.recording import record
from unijob._enqueue.outbox import outboxes
from unijob._features.relay import relay
from unijob._timings import timings
from unijob.contrib.sqlalchemy import install
from unijob.errors import BrokerError
from unijob_contract import jobs, journal
from unijob_contract.waiting import wait_for


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, server, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/app.db"
    return server("postgresql").url.replace("postgresql", "postgresql+psycopg", 1)


@pytest.fixture
def Session(url, own_hooks):
    engine = create_engine(url)
    Base.metadata.drop_all(engine)
    Base.metadata.create_all(engine)
    install(maker := sessionmaker(engine))
    yield maker
    engine.dispose()


def waiting(job_queue):
    return [job_queue.arguments(each)["mark"] for each in job_queue.enqueued(jobs.note)]


def test_a_record_is_loaded_afresh_in_the_runs_one_session(Session, job_queue):
    with Session.begin() as session:
        session.add(order := Order())
        with pytest.raises(unijob.SerializationError, match="flush that first"):
            ship.enqueue(order)
        session.flush()
        ship.enqueue(order)
        ship.enqueue(order)
        order.state = "paid"
    job_queue.drain()
    assert [(run.mark, run.same_session) for run in journal.read()] == [("paid", True), ("shipped", True)]
    assert Session.kw["bind"].pool.checkedout() == 0


def test_a_record_that_is_gone_is_not_found(Session, job_queue):
    with Session.begin() as session:
        session.add(order := Order(id=7))
        ship.enqueue(order)
    with Session.begin() as session:
        session.delete(session.get(Order, 7))
    with pytest.raises(unijob.RecordNotFound, match="the Order that the job was given"):
        job_queue.drain()


WRITES = {
    "unflushed": lambda session: session.add(Order(id=2)),
    "flushed": lambda session: (session.add(Order(id=2)), session.flush()),
    "changed": lambda session: setattr(session.get(Order, 1), "state", "paid"),
    "text": lambda session: session.execute(text("update orders set state = 'paid'")),
    "returning": lambda session: session.execute(text("/* a */ update orders set state = 'paid' returning id")).all(),
    "connection": lambda session: session.connection().execute(Order.__table__.delete()),
}


def test_a_transaction_with_writes_holds_a_job_and_one_that_only_reads_does_not(Session, job_queue, seen):
    with Session.begin() as session:
        session.add(Order(id=1))
    for name, write in WRITES.items():
        with Session() as session:
            write(session)
            jobs.note.enqueue(name)
            assert waiting(job_queue) == []
    assert seen == ["deferred", "dropped"] * len(WRITES)

    with Session() as session:
        session.execute(text("WITH t AS (SELECT replace('a', 'a', 'b')) SELECT * FROM t"))
        session.execute(text("/* route=orders/create */ SELECT 1"))
        jobs.note.enqueue("only read")
        session.scalars(select(Order).with_for_update()).all()
        jobs.note.enqueue("only locked")
        session.add(Order(id=3))
        jobs.note.using(after_commit=False).enqueue("at once")
        assert waiting(job_queue) == ["only read", "only locked", "at once"]


def test_savepoints(Session, job_queue):
    with Session.begin() as session:
        session.add(Order())
        jobs.note.enqueue("outer")
        with session.begin_nested():
            jobs.note.enqueue("kept")
        savepoint = session.begin_nested()
        with session.begin_nested():
            unijob.enqueue_all([jobs.note.prepare("undone")])
        savepoint.rollback()
        assert waiting(job_queue) == []
    assert waiting(job_queue) == ["outer", "kept"]


def test_a_forgotten_session_drops_its_jobs_aloud(Session, job_queue, caplog):
    session = Session()
    session.add(Order())
    jobs.note.enqueue("forgotten")
    del session
    gc.collect()
    assert "was dropped, since its transaction rolled back" in caplog.text


def test_an_autocommit_write_holds_nothing_and_an_explicit_begin_always_does(Session, job_queue):
    with Session(bind=Session.kw["bind"].execution_options(isolation_level="AUTOCOMMIT")) as session:
        session.execute(text("update orders set state = 'paid'"))
        session.add(Order())
        jobs.note.enqueue("unflushed")
        session.flush()
        jobs.note.enqueue("flushed")
    with pytest.raises(KeyError), Session.begin():
        jobs.note.enqueue("before the first write")
        raise KeyError
    assert waiting(job_queue) == ["flushed", "unflushed"]


@pytest.mark.parametrize("mode", ["conditional_savepoint", "create_savepoint"])
def test_a_session_that_has_joined_a_connections_transaction_waits_for_that(Session, mode):
    adapter, rows = record(), []
    unijob.after_enqueue(lambda envelope: rows.append(outbox_rows(Session)))
    for end in ("rollback", "commit"):
        with Session.kw["bind"].connect() as connection:
            connection.execute(Order.__table__.insert())
            with Session(bind=connection, join_transaction_mode=mode) as session:
                session.add(Order())
                sent = jobs.note.enqueue(end)
                session.commit()
                with pytest.raises(KeyError), session.begin_nested():
                    jobs.note.enqueue("undone")
                    raise KeyError
            assert adapter.sent == []
            getattr(connection, end)()
    assert (adapter.sent, rows, outbox_rows(Session)) == ([sent], [1], 0)


def outbox_rows(Session):
    with Session.kw["bind"].connect() as connection:
        return connection.scalar(text("select count(*) from unijob_outbox"))


def test_a_job_that_a_flush_enqueues_at_the_commit_has_its_row(Session):
    rows = []
    record()
    unijob.after_enqueue(lambda envelope: rows.append(outbox_rows(Session)))
    event.listen(Session, "after_flush", lambda session, context: jobs.note.enqueue("flushed"))
    with Session() as session:
        session.add(Order())
        session.commit()
    assert rows == [1]


def test_with_metadata_the_table_is_left_to_migrations(url, own_hooks):
    record()
    engine, metadata = create_engine(url), MetaData()
    install(maker := sessionmaker(engine), metadata=metadata)
    metadata.drop_all(engine)
    with pytest.raises(unijob.ConfigurationError, match="alembic upgrade head") as caught, maker.begin():
        jobs.note.enqueue("hunter" + "2")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    metadata.create_all(engine)
    with maker.begin():
        jobs.note.enqueue("sent")
    engine.dispose()


def test_an_async_commit_survives_an_outage_and_a_relay_sends_its_row(url, Session, monkeypatch, seen):
    def down(envelopes):
        raise BrokerError("down")

    async def view():
        engine = create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:"))
        install(maker := async_sessionmaker(engine))
        async with maker() as session:
            await session.execute(text("insert into orders values (1, 'new') returning id"))
            sent = jobs.note.enqueue("plain")
            await session.commit()
        await engine.dispose()
        return sent

    adapter = record()
    with monkeypatch.context() as patch:
        patch.setattr(adapter, "send", down)
        sent = asyncio.run(view())
    monkeypatch.setattr(timings, "lease", 0.01)
    [outbox] = outboxes()
    wait_for(lambda: not relay(outbox))
    assert (adapter.sent, seen) == ([sent], ["deferred", "outboxed", "enqueued"])


def test_without_an_outbox_a_failed_send_is_raised_after_the_hosts_callbacks(Session, monkeypatch):
    install(Session := sessionmaker(Session.kw["bind"]), outbox=False)

    def down(envelopes):
        raise BrokerError("down")

    monkeypatch.setattr(record(), "send", down)
    called = []
    event.listen(Session, "after_commit", called.append)
    with Session() as session:
        session.add(Order())
        sent = [jobs.note.enqueue(1), jobs.note.enqueue(2)]
        with pytest.raises(unijob.EnqueueError, match="is committed") as caught:
            session.commit()
        assert (list(caught.value.unsent), called) == (sent, [session])
        assert session.scalar(select(Order.state)) == "new"


def test_async_sessions_send_off_the_loop_and_load_on_it(url, Session, job_queue):
    threads = []
    unijob.after_enqueue(lambda envelope: threads.append(threading.current_thread()))

    async def view():
        engine = create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:"))
        install(maker := async_sessionmaker(engine))
        async with maker.begin() as session:
            session.add(order := Order(id=1))
            await ship_async.aenqueue(order)
            assert job_queue.enqueued() == []
        await job_queue.adrain()
        assert engine.pool.checkedout() == 0
        await engine.dispose()

    asyncio.run(view())
    assert [run.mark for run in journal.read()] == ["new"]
    assert len(threads) == 1
    assert threads[0] is not threading.main_thread()
    with Session() as session:
        assert session.get(Order, 1).state == "shipped"
