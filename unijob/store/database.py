"""The SQL store's connections: they give up in time, and never cross a fork."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from importlib.util import find_spec
from typing import Any, TypeVar

import sqlalchemy as sql
from sqlalchemy.exc import SQLAlchemyError

from unijob._adapter.url import BackendURL
from unijob._fork import PerProcess
from unijob.errors import ConfigurationError, StoreError

T = TypeVar("T")

_PATIENCE = 3  # a send that waits for the store and then for its broker still fails within 10 s
_CONNECT_ARGS: dict[str, dict[str, Any]] = {
    # Behind PgBouncer in transaction mode, a prepared statement is on another server connection than its next use.
    "psycopg": {"connect_timeout": _PATIENCE, "prepare_threshold": None},
    "psycopg2": {"connect_timeout": _PATIENCE},
}


class Database:
    def __init__(self, url: BackendURL) -> None:
        self._translating = url.translating(SQLAlchemyError, OSError, into=StoreError)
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
        """Call `work` with a connection in autocommit mode. Raises StoreError."""
        with self._translating:
            return self._in_time(work)

    def _in_time(self, work: Callable[[sql.Connection], T]) -> T:
        """Work in a thread, since drivers wait without limit for a server that has frozen."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                with self._engine.get().connect() as connection:
                    if not future.set_running_or_notify_cancel():
                        return
                    value = work(connection)
                future.set_result(value)
            except BaseException as error:
                if not future.cancelled():
                    future.set_exception(error)

        threading.Thread(target=run, name="unijob-store", daemon=True).start()
        try:
            return future.result(_PATIENCE)
        except TimeoutError:
            raise TimeoutError(f"no answer within {_PATIENCE} s") from None
        finally:
            future.cancel()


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
        max_overflow=-1,
    )
