"""SQLAlchemy's private names."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.event.registry import _EventKey
from sqlalchemy.orm import Session
from sqlalchemy.orm.mapper import _all_registries


def every_mapper() -> list[Any]:
    return [mapper for registry in _all_registries() for mapper in registry.mappers]


def has_unflushed_changes(session: Session) -> bool:
    """`session.new` and `session.dirty` copy all that is pending, each time that they are asked."""
    if session._new or session._deleted:
        return True
    changed = (state.obj() for state in session.identity_map._modified)
    return any(record is not None and session.is_modified(record) for record in changed)


def is_set_to_autocommit(connection: Connection) -> bool:
    """Whether its engine or its execution options say so."""
    return connection._is_autocommit_isolation()


def flask_engines(db: Any) -> dict[Any, dict[str | None, Engine]]:
    """Flask-SQLAlchemy's engines, by application and bind key. Its public way needs an application context."""
    return dict(db._app_engines)


def listen_to(connection: Connection, event: str, listener: Callable[..., object]) -> Callable[[], None]:
    """Returns what removes the listener.

    In 2.0, `event.listen` may refuse the connection of an engine that `execution_options` has made.
    """
    key: _EventKey[Connection] = _EventKey(connection, event, listener, connection)
    key.listen()
    return key.remove


def around_commit(connection: Connection, before: Callable[[], None], after: Callable[[], None]) -> None:
    """A connection's own event comes too early for sending, and too late for a failure to be rolled back."""
    commit = connection._commit_impl

    def wrapped() -> None:
        try:
            before()
        except BaseException:
            connection._rollback_impl()
            raise
        commit()
        after()

    connection._commit_impl = wrapped  # type: ignore[method-assign]
