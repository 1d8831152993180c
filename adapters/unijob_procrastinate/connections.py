"""Connections that give up in time, and a pool of them for each process.

psycopg's own pool does not fit: its threads are gone after a fork, it hides why a connection cannot be made, and it
waits without limit for a server that has frozen.
"""

import os
import threading
import time
import weakref
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg.pq import TransactionStatus

from unijob_procrastinate.address import Address

T = TypeVar("T")

# A send fails within 10 s, even if it waits for a connection, then for the server, and then cancels its statement.
_WAIT_FOR_A_CONNECTION = 3
_LONGEST_SILENCE = 5
_WAIT_FOR_A_CANCEL = 1


class NoAnswer(psycopg.OperationalError):
    """The server has not answered in time."""


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """A connection that hangs up on a silent server."""

    @classmethod
    def to(cls, address: Address) -> "Connection":
        # Behind PgBouncer in transaction mode, a prepared statement is on another server connection than its next use.
        return cls.connect(autocommit=True, prepare_threshold=None, **address.parameters)

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        """psycopg passes each exchange with the server through this method."""
        try:
            return super().wait(_until_silence(gen), *args, **kwargs)
        except NoAnswer:
            # A statement that waits for a lock would keep its place on the server, and take effect later.
            if psycopg.capabilities.has_cancel_safe():
                with suppress(psycopg.Error):
                    self.cancel_safe(timeout=_WAIT_FOR_A_CANCEL)
            self.close()
            raise

    def is_alive(self) -> bool:
        """Tell, without a request, whether the server has kept this idle connection open."""
        try:
            # A server that shuts down first says why, so only the second read finds the end.
            self.pgconn.consume_input()
            self.pgconn.consume_input()
        except psycopg.Error:
            return False
        return True


def _until_silence(exchange: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
    """psycopg resumes an exchange ten times a second, and tells it whether the socket has become ready."""
    last_heard = time.monotonic()
    try:
        waits_for = next(exchange)
        while True:
            is_ready = yield waits_for
            if is_ready:
                last_heard = time.monotonic()
            elif time.monotonic() - last_heard > _LONGEST_SILENCE:
                raise NoAnswer(f"no answer within {_LONGEST_SILENCE} s")
            waits_for = exchange.send(is_ready)
    except StopIteration as end:
        result: T = end.value
        return result


class Pool:
    """Each process opens up to `size` connections of its own, as it needs them.

    A forked child leaves its parent's untouched, since closing one would close it for both.
    """

    def __init__(self, address: Address, size: int) -> None:
        self._address = address
        self._size = size
        self._by_process: dict[int, _OwnConnections] = {}
        weakref.finalize(self, _close_idle, self._by_process)

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        own = self._own()
        if not own.free.acquire(timeout=_WAIT_FOR_A_CONNECTION):
            raise NoAnswer(f"all {self._size} connections of this process were busy for {_WAIT_FOR_A_CONNECTION} s")
        connection = None
        try:
            connection = own.take_idle() or Connection.to(self._address)
            yield connection
        finally:
            if connection:
                own.put_back(connection)
            own.free.release()

    def _own(self) -> "_OwnConnections":
        # The process id also shows a fork that C code made, such as uWSGI's, which calls no Python hook.
        pid = os.getpid()
        return self._by_process.get(pid) or self._by_process.setdefault(pid, _OwnConnections(self._size))


class _OwnConnections:
    def __init__(self, size: int) -> None:
        self.free = threading.Semaphore(size)
        self.idle: list[Connection] = []

    def take_idle(self) -> Connection | None:
        while True:
            try:
                connection = self.idle.pop()
            except IndexError:
                return None
            if connection.is_alive():
                return connection
            connection.close()

    def put_back(self, connection: Connection) -> None:
        if connection.pgconn.transaction_status == TransactionStatus.IDLE:
            self.idle.append(connection)
        else:  # it is broken, or an exception such as a job's timeout has left it in the middle of a statement
            connection.close()


def _close_idle(by_process: dict[int, _OwnConnections]) -> None:
    own = by_process.get(os.getpid())
    while own and own.idle:
        own.idle.pop().close()
