"""The SQL store's connections: they are few, give up in time, and never cross a fork."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeVar

import sqlalchemy as sql
from sqlalchemy.exc import SQLAlchemyError

from unijob._adapter.url import BackendURL
from unijob._conflicts import retrying_conflicts
from unijob._fork import PerProcess
from unijob._threads import BoundedThreads
from unijob.errors import ConfigurationError, StoreError

T = TypeVar("T")

_PATIENCE = 3  # a send that waits for the store and then for its broker still fails within 10 s
_MOST_CONNECTIONS = 10  # for each process, so that a locked table leaves the server's others to the application

# There are so few connections that one to a server which has vanished must not wait for ever.
_LIBPQ = {"connect_timeout": _PATIENCE, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 30_000}
_MYSQL = {"connect_timeout": _PATIENCE, "read_timeout": 60, "write_timeout": 60}
_CONNECT_ARGS: dict[str, dict[str, Any]] = {
    # Behind PgBouncer in transaction mode, a prepared statement is on another server connection than its next use.
    "psycopg": {**_LIBPQ, "prepare_threshold": None},
    "psycopg2": _LIBPQ,
    "pymysql": _MYSQL,
    "mysqldb": _MYSQL,
}


class Database:
    def __init__(self, url: BackendURL) -> None:
        self._translating = url.translating(SQLAlchemyError, OSError, into=StoreError)
        self._threads = PerProcess(lambda: BoundedThreads("unijob-store", _MOST_CONNECTIONS))
        try:
            resolved = _resolve(url)
            self._engine = PerProcess(lambda: _engine(resolved))
            self.dialect = self._engine.get().dialect.name
        except ConfigurationError:
            raise
        except (SQLAlchemyError, ImportError, ValueError) as error:
            raise ConfigurationError(
                f"store={url} cannot be used ({url.scrub(str(error))}). "
                "Give redis://..., or a SQLAlchemy URL whose driver is installed, such as postgresql+psycopg://..."
            ) from None

    def run(self, work: Callable[[sql.Connection], T]) -> T:
        """Call `work` with a connection in autocommit mode, and again after a conflict. Raises StoreError."""
        give_up = time.monotonic() + _PATIENCE

        def attempt() -> T:
            with self._engine.get().connect() as connection:
                if time.monotonic() > give_up:  # the caller has been told that it failed
                    raise TimeoutError
                return work(connection)

        with self._translating:
            try:
                # In a thread, since drivers wait without limit for a server that has frozen.
                return self._threads.get().call(lambda: retrying_conflicts(attempt), _PATIENCE)
            except TimeoutError:
                raise TimeoutError(f"no answer within {_PATIENCE} s") from None


def _resolve(given: BackendURL) -> sql.URL:
    scheme = given.scheme
    if scheme in ("postgres", "postgresql"):  # as hosting providers write it
        scheme = "postgresql+psycopg2" if find_spec("psycopg2") and not find_spec("psycopg") else "postgresql+psycopg"
    url = sql.make_url(f"{scheme}://{given.location}")
    if url.get_dialect().is_async:
        raise ConfigurationError(f"store={given} names an async driver; use a plain one.")
    return url


def _engine(url: sql.URL) -> sql.Engine:
    ours = _CONNECT_ARGS.get(url.get_driver_name(), {})
    return sql.create_engine(
        url,
        connect_args={name: value for name, value in ours.items() if name not in url.query},
        isolation_level="AUTOCOMMIT",
        hide_parameters=True,
        pool_pre_ping=True,
        pool_size=_MOST_CONNECTIONS,
        max_overflow=1,  # for the one that shows that this process lives, which is made while another is in use
    )
