"""The outbox in a Django database."""

import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from django.apps import apps
from django.core import checks
from django.db import DEFAULT_DB_ALIAS, Error, connections, router, transaction
from django.db.models.signals import post_migrate, pre_migrate

from unijob._config.settings import settings
from unijob._conflicts import retrying_conflicts
from unijob._enqueue.outbox import INSERT, TABLE, Outbox, Outboxes, Statement
from unijob._enqueue.transactions import Pending, rows_for
from unijob._fork import ClosedAtFork
from unijob._hooks import context
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope
from unijob.contrib.django import tenants
from unijob.errors import ConfigurationError, MissingKey, StoreError, UnreadableMessage

APP = "unijob.contrib.django"
"""The table comes with this app, which a project that only has a library's `install()` lacks."""

_MODEL = "unijob.OutboxRow"
_PARAMETER = re.compile(r":(\w+)")


@dataclass
class _Databases:
    by_alias: dict[str, "DjangoOutbox"] = field(default_factory=dict)
    migrating: bool = False
    """A data migration may enqueue before the table is there."""


def install() -> None:
    runtime[Outboxes].finders["django"] = _outboxes
    pre_migrate.connect(_note_migrating)
    post_migrate.connect(_note_migrating)
    post_migrate.connect(_gather_in_the_public_schema)


def choose(given: object) -> None:
    """Give an outbox to the databases that `UNIJOB["outbox"]` names."""
    aliases: object
    if given and not apps.is_installed(APP):
        raise ConfigurationError(f'the outbox needs its table; add "{APP}" to INSTALLED_APPS, and migrate.')
    if isinstance(given, bool):
        aliases = [DEFAULT_DB_ALIAS] if given else []
    elif isinstance(given, str):
        aliases = [given]
    else:
        aliases = given
    if not isinstance(aliases, list | tuple) or not all(alias in connections for alias in aliases):
        raise ConfigurationError(f"outbox is False, or a list of aliases from DATABASES: {', '.join(connections)}.")
    runtime[_Databases].by_alias = {alias: DjangoOutbox(alias) for alias in aliases}


def check_routers(**details: Any) -> list[Any]:
    """`migrate` silently makes no table where a router says no, and then every commit with a job fails."""
    errors = []
    for alias in runtime[_Databases].by_alias:
        if not _outbox_of(alias) or tenants.has_schemas(connections[alias]):  # there, unijob makes the table itself
            continue
        if not router.allow_migrate_model(alias, apps.get_model(_MODEL)):
            migrate = f"manage.py migrate --database {alias} unijob"
            hint = (
                f'Let allow_migrate accept the app "unijob" there. If you have migrated already, run "{migrate} zero '
                f'--fake" and then "{migrate}". Or name other databases in UNIJOB["outbox"].'
            )
            message = f"A database router keeps the table {TABLE} out of the database {alias!r}."
            errors.append(checks.Error(message, hint=hint, id="unijob.E002"))
    return errors


def write(connection: Any, jobs: Sequence[Pending]) -> None:
    """Insert their rows, in the transaction that is about to commit."""
    outbox = _outbox_of(connection.alias)
    if not (jobs and outbox) or (runtime[_Databases].migrating and outbox.is_missing()):
        return
    if rows := rows_for(jobs, outbox):
        try:
            with connection.cursor() as cursor:
                cursor.executemany(_sql(INSERT, connection), [_values(INSERT, row) for row in rows])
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

    @property
    def way_out(self) -> str:
        command = "migrate_schemas --shared" if tenants.has_schemas(connections[self._alias]) else "migrate unijob"
        if self._alias != DEFAULT_DB_ALIAS:
            command += f" --database {self._alias}"
        return f"The database {self._alias!r} has no table {TABLE}. Run: manage.py {command}"

    def run(self, *statements: Statement) -> list[Any]:
        connection = connections[self._alias]
        # A relay's thread keeps no SQLite file open while its worker forks.
        briefly = connection.vendor == "sqlite" and connection.connection is None
        with self._guard.using() if briefly else nullcontext():
            try:
                return retrying_conflicts(partial(_execute, connection, statements))
            except Error as error:
                self.close()
                said = f"The outbox in the database {self._alias!r} failed ({type(error).__name__})."
                raise StoreError(self.way_out if self.is_missing() else said) from error
            finally:
                if briefly:
                    self.close()

    def close(self) -> None:
        connection = connections[self._alias]
        if not connection.in_atomic_block:
            connection.close()

    def is_missing(self) -> bool:
        with suppress(Error), tenants.in_schema(tenants.public_schema()):
            return TABLE not in connections[self._alias].introspection.table_names()
        return False


def _execute(connection: Any, statements: Sequence[Statement]) -> list[Any]:
    by_hand = not (connection.get_autocommit() or connection.in_atomic_block)  # as the user has just committed
    try:
        with connection.cursor() as cursor:
            for sql, given in statements:
                cursor.execute(_sql(sql, connection), _values(sql, given))
            rows = cursor.fetchall() if cursor.description else []
    except Error:
        if by_hand:
            connection.rollback()
        raise
    if by_hand:
        connection.commit()
    return list(rows)


def _outboxes() -> list[DjangoOutbox]:
    found = (_outbox_of(alias) for alias in runtime[_Databases].by_alias)
    return [outbox for outbox in found if outbox]


def _outbox_of(alias: str) -> DjangoOutbox | None:
    """A database in memory keeps nothing through a crash."""
    connection = connections[alias]
    if connection.vendor == "unknown" or (connection.vendor == "sqlite" and connection.is_in_memory_db()):
        return None
    return runtime[_Databases].by_alias.get(alias)


def _note_migrating(signal: object, **details: Any) -> None:
    runtime[_Databases].migrating = signal is pre_migrate


def _gather_in_the_public_schema(sender: Any, using: str, **details: Any) -> None:
    """With django-tenants, all rows are in one table, whichever list of apps unijob is in.

    0.3.0 wrote them into the tenant's own table, where no relay looks. Those are moved as each schema is migrated.
    """
    connection = connections[using]
    outbox = _outbox_of(using)
    if not (sender.label == "unijob" and outbox and tenants.has_schemas(connection)):
        return
    if outbox.is_missing():
        with tenants.in_schema(tenants.public_schema()), connection.schema_editor() as editor:
            editor.create_model(apps.get_model(_MODEL))
    schema = connection.schema_name
    if schema == tenants.public_schema() or TABLE not in connection.introspection.table_names():
        return
    own_table = f"{connection.ops.quote_name(schema)}.{TABLE}"
    with transaction.atomic(using), connection.cursor() as cursor:
        cursor.execute(f"delete from {own_table} returning id, prefix, backend, envelope")
        for id, prefix, backend, envelope in cursor.fetchall():
            cursor.execute(_sql(INSERT, connection), [id, prefix, backend, _carrying(schema, envelope)])


def _carrying(schema: str, stored: str) -> str:
    """The envelope, so changed that its job runs in the schema where its row was found."""
    keys = settings().keys
    try:
        envelope = keys.open(Envelope.loads(stored))
    except (UnreadableMessage, MissingKey):
        return stored
    return keys.seal(context.with_value(envelope, tenants.CARRIED_AS, schema)).dumps()


def _sql(statement: str, connection: Any) -> str:
    table = TABLE
    if tenants.has_schemas(connection):
        table = f"{connection.ops.quote_name(tenants.public_schema())}.{TABLE}"
    return _PARAMETER.sub("%s", statement).format(table=table)


def _values(statement: str, given: dict[str, Any]) -> list[Any]:
    return [given[name] for name in _PARAMETER.findall(statement)]
