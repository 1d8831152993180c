"""Running statements. The schema is made when a write first finds it missing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import errors

from unijob_procrastinate import schema
from unijob_procrastinate.address import Address
from unijob_procrastinate.connections import Connection, Pool

Rows = list[tuple[Any, ...]]

_NO_SCHEMA = (errors.InvalidSchemaName, errors.UndefinedTable, errors.UndefinedObject, errors.UndefinedFunction)


class Database:
    """Each statement is a transaction of its own, and takes one round trip. Every failure is a `BrokerError`."""

    def __init__(self, address: Address, connections: int) -> None:
        self.address = address
        self._pool = Pool(address, connections)
        self._translating = address.url.translating(psycopg.Error)

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        with self._translating, self._pool.connection() as db:
            yield db

    def write(self, statement: str, values: Mapping[str, object] | None = None) -> Rows:
        with self.connection() as db:
            return write(db, statement, values)

    def read(self, query: str, values: Mapping[str, object] | None = None) -> Rows:
        """It gives no rows where there is no schema, so that a command with a mistyped URL makes none."""
        with self.connection() as db:
            try:
                return db.execute(query, values).fetchall()
            except _NO_SCHEMA:
                if not schema.is_needed(db):
                    return []
            return write(db, query, values)


def write(db: Connection, statement: str, values: Mapping[str, object] | None) -> Rows:
    try:
        cursor = db.execute(statement, values)
    except _NO_SCHEMA:
        schema.create(db)
        cursor = db.execute(statement, values)
    return cursor.fetchall() if cursor.pgresult and cursor.pgresult.ntuples else []
