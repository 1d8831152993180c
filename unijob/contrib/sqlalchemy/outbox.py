"""The outbox for SQLAlchemy. It works on connections of its own, made as the user's engine makes them."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

import sqlalchemy as sql
from sqlalchemy.dialects.mysql import LONGTEXT
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.util import await_only, greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

from unijob._config.settings import settings
from unijob._conflicts import retrying_conflicts
from unijob._enqueue.aenqueue import to_thread
from unijob._enqueue.outbox import INSERT, TABLE, Outbox, Statement
from unijob._enqueue.transactions import Pending, rows_for
from unijob._fork import ClosedAtFork, PerProcess
from unijob.errors import ConfigurationError, StoreError

T = TypeVar("T")

_SCHEMA_ON_POSTGRESQL = sql.text(
    "select coalesce("
    "(select nspname from pg_class join pg_namespace on pg_namespace.oid = relnamespace "
    f"where pg_class.oid = to_regclass('{TABLE}')), current_schema())"
)


def table_in(metadata: sql.MetaData) -> sql.Table:
    return sql.Table(
        TABLE,
        metadata,
        sql.Column("id", sql.String(32), primary_key=True),
        sql.Column("prefix", sql.String(64), nullable=False),
        sql.Column("backend", sql.String(200), nullable=False),
        sql.Column("envelope", sql.Text().with_variant(LONGTEXT, "mysql", "mariadb"), nullable=False),
        sql.Column("owner", sql.String(16)),
        sql.Column("due", sql.Double),
        extend_existing=True,
    )


def without_blocking(function: Callable[[], T]) -> T:
    """Call the function. Inside an async session's call, that is done in a thread, which leaves the loop free."""
    if in_greenlet():
        return await_only(to_thread(function))
    return function()


class SqlAlchemyOutbox(Outbox):
    def __init__(self, engine: sql.Engine, table: sql.Table | None) -> None:
        """A `table` is the user's to create."""
        self._theirs = engine
        self._table = table if table is not None and table.schema else None
        """The table with its schema, once that is known."""
        self._to_create = table is None
        self._way_out = (
            "Let this database user create it, or give install() your metadata= and run your migrations."
            if table is None
            else "Run: alembic revision --autogenerate && alembic upgrade head"
        )
        self._engine = PerProcess(self._own_engine)
        self._loop = PerProcess(_loop_in_a_thread)
        self._file = ClosedAtFork(lambda: None) if engine.dialect.name == "sqlite" else None
        if self._to_create:
            sql.event.listen(engine, "engine_connect", self._before_a_transaction)

    def write(self, connection: sql.Connection, jobs: Sequence[Pending]) -> None:
        """Insert their rows, in the transaction that is about to commit."""
        if rows := rows_for(jobs, self):
            table = without_blocking(self._located) if self._table is None else self._table
            try:
                connection.execute(self._text(INSERT, table), rows)
            except DBAPIError as error:
                error.hide_parameters = True  # they hold the jobs' arguments
                if without_blocking(self._is_missing):
                    raise ConfigurationError(self._missing()) from error
                raise

    def run(self, *statements: Statement) -> list[Any]:
        table = self._located()

        def execute(connection: sql.Connection) -> list[Any]:
            for text, given in statements:
                result = connection.execute(self._text(text, table), given)
            return [tuple(row) for row in result] if result.returns_rows else []

        self._create()
        try:
            return retrying_conflicts(lambda: self._work(execute))
        except (SQLAlchemyError, OSError) as error:
            said = f"The outbox in {self._theirs.url!r} failed ({type(error).__name__})."
            raise StoreError(self._missing() if self._is_missing() else said) from error

    def _before_a_transaction(self, connection: sql.Connection) -> None:
        current = settings()
        if self._to_create and not all(current.named(name).in_process for name in current.names):
            without_blocking(self._create)

    def _located(self) -> sql.Table:
        """Statements name the table's schema, since a session may look only in that of its tenant."""
        if self._table is None:
            try:
                schema = self._find_schema()
            except (SQLAlchemyError, OSError):  # it is looked for again at the next use
                return table_in(sql.MetaData())
            self._table = table_in(sql.MetaData(schema=schema))
        return self._table

    def _find_schema(self) -> str | None:
        dialect = self._theirs.dialect.name
        if dialect in ("mysql", "mariadb"):
            return self._theirs.url.database
        if dialect != "postgresql":
            return None
        # The pool's listeners may choose a schema by the caller's thread or context, which a relay would not have.
        with ThreadPoolExecutor(1, "unijob-outbox") as thread:
            finding = thread.submit(Context().run, self._work, lambda db: db.scalar(_SCHEMA_ON_POSTGRESQL))
            schema: str | None = finding.result()
        return schema

    def _create(self) -> None:
        if self._to_create:
            table = self._located()
            with suppress(SQLAlchemyError, OSError):  # another process was first, or the next use tells what is wrong
                self._work(lambda connection: table.create(connection, checkfirst=True))
                self._to_create = False

    def _is_missing(self) -> bool:
        schema = self._located().schema
        with suppress(SQLAlchemyError, OSError):
            return not self._work(lambda connection: sql.inspect(connection).has_table(TABLE, schema))
        return False

    def _missing(self) -> str:
        return f"The database {self._theirs.url!r} has no table {self._located().fullname}. {self._way_out}"

    def _text(self, statement: str, table: sql.Table) -> sql.TextClause:
        return sql.text(statement.format(table=self._theirs.dialect.identifier_preparer.format_table(table)))

    def _work(self, function: Callable[[sql.Connection], T]) -> T:
        def work() -> T:
            engine = self._engine.get()
            try:
                with engine.begin() as connection:
                    return function(connection)
            finally:
                if self._file:  # no SQLite file stays open while a worker forks
                    engine.dispose()

        def anywhere() -> T:
            if not self._theirs.dialect.is_async:
                return work()
            return asyncio.run_coroutine_threadsafe(greenlet_spawn(work), self._loop.get()).result()

        if not self._file:
            return anywhere()
        with self._file.using():
            return anywhere()

    def _own_engine(self) -> sql.Engine:
        """The user's pool may be exhausted by the very commit, and an async one belongs to the user's loop."""
        return sql.Engine(self._theirs.pool.recreate(), self._theirs.dialect, self._theirs.url, hide_parameters=True)


def _loop_in_a_thread() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="unijob-outbox", daemon=True).start()
    return loop


class Databases:
    """The outboxes of one installation. Its engines are asked for each time, since it may be bound anew."""

    def __init__(self, tables: Callable[[], dict[sql.Engine, sql.Table | None]]) -> None:
        """`tables` gives each engine with the table that is the user's to create there, if any."""
        self._tables = tables
        self._by_url: dict[sql.URL, SqlAlchemyOutbox] = {}

    def __call__(self) -> list[SqlAlchemyOutbox]:
        for engine, table in self._tables().items():
            if engine.url not in self._by_url and not _is_in_memory(engine.url):
                self._by_url[engine.url] = SqlAlchemyOutbox(engine, table)
        return list(self._by_url.values())

    def of(self, connection: sql.Connection) -> SqlAlchemyOutbox | None:
        """None for an engine that only this session is bound to, since no relay would know it."""
        self()
        return self._by_url.get(connection.engine.url)


def _is_in_memory(url: sql.URL) -> bool:
    if url.get_backend_name() != "sqlite":
        return False
    return url.database in (None, "", ":memory:") or url.query.get("mode") == "memory"
