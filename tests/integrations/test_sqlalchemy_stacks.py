"""SQLAlchemy as Flask, SQLModel, MariaDB and applications with tenants use it."""

import asyncio
from contextvars import ContextVar

import flask
import pytest
import sqlmodel
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import Column, Integer, MetaData, Table, create_engine, event, inspect, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

import unijob
from integrations.models import Base, Order
from support.mariadb import MariaDB
from support.recording import record
from unijob._enqueue.outbox import outboxes
from unijob._features.relay import relay
from unijob._timings import timings
from unijob.contrib.sqlalchemy import install, session
from unijob.errors import BrokerError
from unijob_contract import jobs, journal
from unijob_contract.waiting import wait_for

pytestmark = pytest.mark.usefixtures("own_hooks")


@pytest.fixture
def outage(monkeypatch):
    """The broker is down. Calling this ends that, and gives the jobs that the relays then send."""

    def down(envelopes):
        raise BrokerError("down")

    def end():
        adapter = record()
        monkeypatch.setattr(timings, "lease", 0.05)
        for outbox in outboxes():
            wait_for(lambda outbox=outbox: not relay(outbox))
        return adapter.sent

    record().send = down
    return end


db = SQLAlchemy()


class Customer(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    greeted_by = db.Column(db.String(20))


class Visit(db.Model):
    __bind_key__ = "audit"
    id = db.Column(db.Integer, primary_key=True)


def create_app(folder, name="shop"):
    app = flask.Flask(name)
    app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{folder}/{name}.db"
    app.config["SQLALCHEMY_BINDS"] = {"audit": f"sqlite:///{folder}/{name}-audit.db"}
    db.init_app(app)
    install(db.session)
    with app.app_context():
        db.create_all()
    return app


def test_flask_keeps_a_job_through_an_outage_in_whichever_bind_is_written(tmp_path, outage):
    sent = []
    with create_app(tmp_path).app_context():
        for records in ([Customer()], [Visit()], [Customer(), Visit()]):
            db.session.add_all(records)
            sent.append(jobs.note.enqueue("kept").id)
            db.session.commit()
        db.session.add(Customer())
        jobs.note.enqueue("undone")
        db.session.rollback()
    assert sorted(each.id for each in outage()) == sent


def test_a_run_has_an_application_context_of_its_own(tmp_path, job_queue):
    @unijob.job
    def greet(customer: Customer):
        assert session() is db.session()
        customer.greeted_by = flask.current_app.name
        db.session.commit()

    @unijob.job
    async def look(customer: Customer):
        journal.write(customer.greeted_by, same=db.session.get(Customer, customer.id) is customer)

    create_app(tmp_path, "earlier")
    with create_app(tmp_path).app_context():
        db.session.add(customer := Customer())
        db.session.flush()
        greet.enqueue(customer)
        look.enqueue(customer)
        db.session.commit()
    job_queue.drain()
    assert [(run.mark, run.same) for run in journal.read()] == [("shop", True)]
    assert not flask.has_app_context()


def test_install_refuses_where_it_finds_no_engine():
    with pytest.raises(unijob.ConfigurationError, match=r"after db.init_app\(app\), or give outbox=False"):
        install(SQLAlchemy())
    with pytest.raises(unijob.ConfigurationError, match="once the sessionmaker is bound"):
        install(sessionmaker())
    with pytest.raises(unijob.ConfigurationError, match="give it the engine"):
        install(sqlmodel.Session)
    install(sessionmaker(), outbox=False)


class Hero(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(default=None, primary_key=True)
    name: str


def test_sessions_on_an_installed_engine_hold_jobs_and_no_others_do(tmp_path, outage):
    engine, other = (create_engine(f"sqlite:///{tmp_path}/{name}.db") for name in ("app", "other"))
    install(engine)
    install(maker := sessionmaker(engine), name="beside")
    Hero.metadata.create_all(engine)
    sent = []
    for opened in (sqlmodel.Session(engine), Session(engine.execution_options(logging_token="copy")), maker()):
        with opened:
            opened.add(Hero(name="undone"))
            jobs.note.enqueue("undone")
            opened.rollback()
            opened.add(Hero(name="kept"))
            sent.append(jobs.note.enqueue("kept").id)
            opened.commit()
    with Session(other) as unrelated, unrelated.begin(), pytest.raises(unijob.EnqueueError):
        jobs.note.enqueue("at once")
    assert sorted(each.id for each in outage()) == sent


def test_a_sqlmodel_record_is_loaded_afresh_on_a_plain_or_an_async_engine(tmp_path, job_queue):
    @unijob.job
    def plain(hero: Hero):
        journal.write(hero.name, same=session().exec(sqlmodel.select(Hero)).one() is hero)

    @unijob.job
    async def awaited(hero: Hero):
        journal.write(hero.name, same=(await session("async").exec(sqlmodel.select(Hero))).one() is hero)

    install(engine := create_engine(f"sqlite:///{tmp_path}/app.db"))
    Hero.metadata.create_all(engine)
    with sqlmodel.Session(engine) as opened:
        opened.add(hero := Hero(id=1, name="at the call"))
        plain.enqueue(hero)
        hero.name = "at the commit"
        opened.commit()
    job_queue.drain()

    async def view():
        install(engine := create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/app.db"), name="async")
        async with AsyncSession(engine) as opened, opened.begin():
            await awaited.aenqueue(await opened.get(Hero, 1))
            assert job_queue.enqueued() == []
        await job_queue.adrain()
        await engine.dispose()

    asyncio.run(view())
    assert [(run.mark, run.same) for run in journal.read()] == [("at the commit", True)] * 2


def test_with_two_transactions_the_row_is_in_the_one_that_commits_last(tmp_path, outage, caplog):
    first, last, replica = (sessionmaker(create_engine(f"sqlite:///{tmp_path}/{name}.db")) for name in "abc")
    install(first, name="first")
    install(last, name="last")
    install(replica, name="replica", outbox=False)
    with pytest.raises(KeyError), last.begin():
        with first.begin():
            jobs.note.enqueue("undone")
        raise KeyError
    with last.begin(), first.begin():
        sent = jobs.note.enqueue("kept")
    with pytest.raises(unijob.EnqueueError), replica.begin(), first.begin():
        jobs.note.enqueue("in memory")
    assert "the last to commit wrote it to no outbox" in caplog.text
    assert [sum(outbox.counts().values()) for outbox in outboxes()] == [0, 1]
    assert outage() == [sent]


@pytest.mark.parametrize("migrated", [False, True])
def test_a_tenants_search_path_hides_no_outbox(server, outage, migrated):
    tenant = ContextVar("tenant", default="public")
    engine = create_engine(server("postgresql").url.replace("postgresql", "postgresql+psycopg", 1))

    @event.listens_for(engine, "checkout")
    def choose_schema(connection, *details):
        connection.execute(f"set search_path = {tenant.get()}")
        connection.commit()

    metadata = MetaData()
    with engine.begin() as connection:
        connection.execute(text("drop table if exists unijob_outbox; create schema if not exists sql_tenant"))
    install(maker := sessionmaker(engine), metadata=metadata if migrated else None)
    metadata.create_all(engine)
    token = tenant.set("sql_tenant")
    with maker.begin() as opened:
        Table("notes", MetaData(), Column("id", Integer)).create(opened.connection())
        sent = jobs.note.enqueue("kept")
    tenant.reset(token)
    assert inspect(engine).get_table_names("sql_tenant") == ["notes"]
    assert outage() == [sent]
    with engine.begin() as connection:
        connection.execute(text("drop schema sql_tenant cascade"))
    engine.dispose()


@pytest.mark.skipif(not MariaDB.program, reason=f"needs {MariaDB.package}")
def test_mariadb_in_autocommit_mode_drops_no_job_and_a_transaction_has_its_outbox(tmp_path, outage):
    with MariaDB(tmp_path / "mariadb") as mariadb:
        install(maker := sessionmaker(engine := create_engine(mariadb.url)))
        with engine.begin() as connection:
            connection.execute(text("create table orders (id integer auto_increment primary key, state text)"))
        with maker() as opened:
            opened.execute(text("insert into orders (state) values ('new') returning id"))
            sent = jobs.note.enqueue("kept")
            opened.commit()
        assert outage() == [sent]

        Base.metadata.create_all(lite := create_engine(f"sqlite:///{tmp_path}/app.db", isolation_level="AUTOCOMMIT"))
        by_sqlalchemy = create_engine(mariadb.url, isolation_level="AUTOCOMMIT")
        by_the_driver = create_engine(mariadb.url, connect_args={"autocommit": True})
        for each in (by_sqlalchemy, by_the_driver, lite):
            adapter = record()
            install(maker := sessionmaker(each))
            with maker() as opened:
                opened.add(Order())
                unflushed = jobs.note.enqueue("unflushed")
                opened.flush()
                flushed = jobs.note.enqueue("flushed")
            assert adapter.sent == [flushed, unflushed]
            each.dispose()
        engine.dispose()


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_alembic_drops_no_table_of_the_outbox_the_store_or_the_queue(database, tmp_path, server):
    if database == "sqlite":
        url = f"sqlite:///{tmp_path}/shop.db"
        unijob.configure(f"huey+{url}")
    else:
        url = server("postgresql").new_database()
        unijob.configure(f"procrastinate+{url}")
    engine, metadata = create_engine(url.replace("postgresql:", "postgresql+psycopg:")), MetaData()
    Table("orders", metadata, Column("id", Integer, primary_key=True))
    install(engine)
    Table("obsolete", MetaData(), Column("id", Integer, index=True)).create(engine)
    jobs.note.enqueue("waits")
    unijob.pause("mail")
    assert {"unijob_outbox", "unijob_store"} <= set(inspect(engine).get_table_names())

    with engine.connect() as connection:
        differences = compare_metadata(MigrationContext.configure(connection, opts={"include_schemas": True}), metadata)
    changes = {(change, subject.name) for change, subject in differences}
    assert changes == {("add_table", "orders"), ("remove_table", "obsolete"), ("remove_index", "ix_obsolete_id")}
    engine.dispose()
