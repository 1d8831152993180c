"""SQLAlchemy, plain or async: records as arguments, one session for each run, and sending after commit."""

import sys
from functools import partial
from importlib import import_module
from typing import Any

from sqlalchemy import Engine, MetaData, Table
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker

from unijob._enqueue.outbox import Outboxes
from unijob._hooks.hooks import around_perform
from unijob._hooks.plain_calls import PlainCalls
from unijob._runtime import runtime
from unijob._serialization.registered import register_type
from unijob.contrib.sqlalchemy import flask, migrations, records, sessions, transactions
from unijob.contrib.sqlalchemy.installations import Installation, Installations
from unijob.contrib.sqlalchemy.outbox import Databases, table_in
from unijob.contrib.sqlalchemy.sessions import async_session, session
from unijob.errors import ConfigurationError

__all__ = ["async_session", "install", "session"]


def install(maker: Any, *, name: str = "default", outbox: bool = True, metadata: MetaData | None = None) -> None:
    """Call it with what your sessions come from, in producers and workers alike.

    That is a `sessionmaker` or an `async_sessionmaker`, Flask-SQLAlchemy's `db`, or the engine if you write
    `Session(engine)`. Give each further one a `name`, which is stored with its records. `outbox=False` is for a
    replica. With `metadata`, the outbox's table is left to your migrations.
    """
    migrations.keep_our_tables()
    source = maker.session if flask.is_extension(maker) else maker
    source = getattr(source, "session_factory", source)  # a scoped_session
    installed = runtime[Installations].by_name
    if name not in installed or installed[name].source is not source:
        _install(name, source, outbox, metadata)
    installation = installed[name]
    if db := flask.extension_of(source):
        installation.application = flask.application_of(db)
    if installation.databases:
        installation.databases()  # each call of an application factory makes new engines


def _install(name: str, source: Any, outbox: bool, metadata: MetaData | None) -> None:
    installation = _installation(name, source)
    if outbox:
        _add_outbox(installation, metadata)
    runtime[Installations].by_name[name] = installation
    if installation.session_class is not Session:
        installation.session_class._unijob_installation = installation  # type: ignore[attr-defined]
    if flask.extension_of(source):
        around_perform(flask.in_an_application_context)
    if isinstance(source, async_sessionmaker | AsyncEngine):
        around_perform(sessions.close_async)
    around_perform(sessions.close_plain)
    runtime[PlainCalls].plain["sqlalchemy"] = sessions.for_a_plain_call
    runtime[PlainCalls].of_coroutines["sqlalchemy"] = sessions.for_an_awaited_call
    register_type(records.MappedInstance, "sqlalchemy", encode=records.key_of, decode=records.load, subclasses=True)
    transactions.watch(installation.session_class)


def _installation(name: str, source: Any) -> Installation:
    if isinstance(source, Engine | AsyncEngine):
        return Installation(name, source, Session, lambda: [_plain(source)], partial(_session_on, source))
    if db := flask.extension_of(source):
        return Installation(name, source, source.class_, lambda: list(flask.engines_of(db).values()), db.session)
    if isinstance(source, sessionmaker):
        return Installation(name, source, source.class_, partial(_bound_to, source), source)
    if isinstance(source, async_sessionmaker):
        # Events need a class of its own, or they would reach every session in the program.
        base = source.kw.get("sync_session_class") or source.class_.sync_session_class
        own_class = type(base.__name__, (base,), {})
        source.configure(sync_session_class=own_class)
        return Installation(name, source, own_class, partial(_bound_to, source), source)
    given = f"the class {source.__name__}" if isinstance(source, type) else f"a {type(source).__name__}"
    raise ConfigurationError(
        f"install takes a sessionmaker, an engine or Flask-SQLAlchemy's db, and was given {given}. "
        "If you write Session(engine), give it the engine."
    )


def _add_outbox(installation: Installation, metadata: MetaData | None) -> None:
    db = flask.extension_of(installation.source)
    if not installation.engines():
        way_out = "Call it after db.init_app(app)" if db else "Call it once the sessionmaker is bound"
        raise ConfigurationError(
            f"install found no engine to keep an outbox in, so a crash or an outage could lose jobs. {way_out}, "
            "or give outbox=False."
        )
    table = None if metadata is None else table_in(metadata)

    def tables() -> dict[Engine, Table | None]:
        if db and metadata:  # which is that of one of its binds
            migrated = metadata.info.get("bind_key")
            return {engine: table if key == migrated else None for key, engine in flask.engines_of(db).items()}
        return dict.fromkeys(installation.engines(), table)

    installation.databases = Databases(tables)
    runtime[Outboxes].finders[f"sqlalchemy {installation.name}"] = installation.databases


def _bound_to(maker: Any) -> list[Engine]:
    binds = [maker.kw.get("bind"), *(maker.kw.get("binds") or {}).values()]
    return [_plain(bind) for bind in binds if bind is not None]


def _plain(bind: Any) -> Engine:
    """The plain engine behind an async one, or behind a connection."""
    engine: Engine = getattr(bind, "sync_engine", bind).engine
    return engine


def _session_on(engine: Engine | AsyncEngine) -> Any:
    """An application that uses SQLModel gets its kind of session, which also has `exec`."""
    if "sqlmodel" not in sys.modules:
        return AsyncSession(engine) if isinstance(engine, AsyncEngine) else Session(engine)
    if isinstance(engine, AsyncEngine):
        return import_module("sqlmodel.ext.asyncio.session").AsyncSession(engine)
    return import_module("sqlmodel").Session(engine)
