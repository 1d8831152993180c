"""The outbox in a Django database."""

import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from django.db import DEFAULT_DB_ALIAS, Error, connections
from django.db.models.signals import post_migrate, pre_migrate

from unijob._enqueue.outbox import INSERT, TABLE, Outbox, Outboxes, Statement
from unijob._enqueue.transactions import Pending, rows_for
from unijob._fork import ClosedAtFork
from unijob._runtime import runtime
from unijob.errors import ConfigurationError, StoreError

_PARAMETER = re.compile(r":(\w+)")


@dataclass
class _Databases:
    by_alias: dict[str, "DjangoOutbox"] = field(default_factory=dict)
    migrating: bool = False
    """A data migration may enqueue before the table is there."""


def install() -> None:
    runtime[Outboxes].finders["django"] = lambda: list(filter(None, map(_outbox_of, runtime[_Databases].by_alias)))
    pre_migrate.connect(_note_migrating)
    post_migrate.connect(_note_migrating)


def choose(given: object) -> None:
    """By `UNIJOB["outbox"]`."""
    aliases = [DEFAULT_DB_ALIAS] if given is True else [] if given is False else given
    aliases = [aliases] if isinstance(aliases, str) else aliases
    if not isinstance(aliases, list | tuple) or not all(alias in connections for alias in aliases):
        raise ConfigurationError(f"outbox is False, or a list of aliases from DATABASES: {', '.join(connections)}.")
    runtime[_Databases].by_alias = {alias: DjangoOutbox(alias) for alias in aliases}


def write(connection: Any, jobs: Sequence[Pending]) -> None:
    """Insert their rows, in the transaction that is about to commit."""
    outbox = _outbox_of(connection.alias)
    if not (jobs and outbox) or (runtime[_Databases].migrating and outbox.is_missing()):
        return
    if rows := rows_for(jobs, outbox):
        try:
            with connection.cursor() as cursor:
                cursor.executemany(_sql(INSERT), [_values(INSERT, row) for row in rows])
        except Error as error:
            connection.rollback()
            missing = outbox.is_missing()
            connection.rollback()
            if missing:
                raise ConfigurationError(f"The transaction is rolled back. {outbox.way_out}") from error
            raise


class DjangoOutbox(Outbox):
    def __init__(self, alias: str) -> None:
        self._alias = alias
        self._guard = ClosedAtFork(lambda: None)
        command = "manage.py migrate unijob" + ("" if alias == DEFAULT_DB_ALIAS else f" --database {alias}")
        self.way_out = f"The database {alias!r} has no table {TABLE}. Run: {command}"

    def run(self, *statements: Statement) -> list[Any]:
        connection = connections[self._alias]
        # A relay's thread keeps no SQLite file open while its worker forks.
        briefly = connection.vendor == "sqlite" and connection.connection is None
        with self._guard.using() if briefly else nullcontext():
            try:
                return _execute(connection, statements)
            except Error as error:
                self.close()
                said = f"The outbox in the database {self._alias!r} failed ({type(error).__name__})."
                raise StoreError(self.way_out if self.is_missing() else said) from error
            finally:
                if briefly:
                    self.close()

    def close(self) -> None:
        if not (connection := connections[self._alias]).in_atomic_block:
            connection.close()

    def is_missing(self) -> bool:
        with suppress(Error):
            return TABLE not in connections[self._alias].introspection.table_names()
        return False


def _execute(connection: Any, statements: Sequence[Statement]) -> list[Any]:
    with connection.cursor() as cursor:
        for sql, given in statements:
            cursor.execute(_sql(sql), _values(sql, given))
        rows = cursor.fetchall() if cursor.description else []
    if not (connection.get_autocommit() or connection.in_atomic_block):  # the user has just committed by hand
        connection.commit()
    return list(rows)


def _outbox_of(alias: str) -> DjangoOutbox | None:
    """A database in memory keeps nothing through a crash."""
    connection = connections[alias]
    lasts = connection.vendor != "unknown" and not (connection.vendor == "sqlite" and connection.is_in_memory_db())
    return runtime[_Databases].by_alias.get(alias) if lasts else None


def _note_migrating(signal: object, **details: Any) -> None:
    runtime[_Databases].migrating = signal is pre_migrate


def _sql(statement: str) -> str:
    return _PARAMETER.sub("%s", statement).format(table=TABLE)


def _values(statement: str, given: dict[str, Any]) -> list[Any]:
    return [given[name] for name in _PARAMETER.findall(statement)]
