"""SQLAlchemy's private names."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.orm.mapper import _all_registries


def every_mapper() -> list[Any]:
    return [mapper for registry in _all_registries() for mapper in registry.mappers]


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
