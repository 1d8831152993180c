"""SQLAlchemy, plain or async: records as arguments, one session for each run, and sending after commit."""

from typing import Any

from sqlalchemy import MetaData
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import sessionmaker

from unijob._enqueue.outbox import Outboxes
from unijob._hooks.hooks import around_perform
from unijob._runtime import runtime
from unijob._serialization.registered import register_type
from unijob.contrib.sqlalchemy import records, sessions, transactions
from unijob.contrib.sqlalchemy.outbox import Databases
from unijob.contrib.sqlalchemy.sessions import session
from unijob.errors import ConfigurationError

__all__ = ["install", "session"]


def install(maker: Any, *, name: str = "default", outbox: bool = True, metadata: MetaData | None = None) -> None:
    """Call it with a `sessionmaker` or an `async_sessionmaker`, in producers and workers alike.

    Give each further one a `name`, which is stored with its records. `outbox=False` is for a replica. With `metadata`,
    the outbox's table is left to your migrations.
    """
    maker = getattr(maker, "session_factory", maker)  # a scoped_session
    if runtime[sessions.Makers].by_name.get(name) is maker:
        return
    if isinstance(maker, async_sessionmaker):
        # Events need a class of its own, or they would reach every session in the program.
        base = maker.kw.get("sync_session_class") or maker.class_.sync_session_class
        target = type(base.__name__, (base,), {})
        maker.configure(sync_session_class=target)
        around_perform(sessions.close_async)
    elif isinstance(maker, sessionmaker):
        target = maker.class_
    else:
        raise ConfigurationError(f"install takes a sessionmaker, and was given a {type(maker).__name__}.")
    target._unijob_name = name  # type: ignore[attr-defined]
    runtime[sessions.Makers].by_name[name] = maker
    around_perform(sessions.close_plain)
    register_type(records.Record, "sqlalchemy", encode=records.key_of, decode=records.load, subclasses=True)
    if outbox:
        databases = runtime[Outboxes].finders[f"sqlalchemy {name}"] = Databases(maker, metadata)
        target._unijob_databases = databases  # type: ignore[attr-defined]
        databases()
    transactions.watch(target)
