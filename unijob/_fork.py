"""The one guard against forks: what a process opens, no other process uses."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """A pool, a lock or an event loop that each process makes for itself, at its first use.

    A forked child keeps its parent's untouched: closing it, even by garbage collection, could close it for both.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: dict[int, T] = {}
        self._locks: dict[int, Any] = {}

    def get(self) -> T:
        # The process id also shows a fork that C code made, such as uWSGI's, which calls no Python hook.
        pid = os.getpid()
        if pid not in self._made:
            with self._locks.setdefault(pid, threading.RLock()):  # making it may start a thread
                if pid not in self._made:
                    self._made[pid] = self._make()
        return self._made[pid]

    def peek(self) -> T | None:
        return self._made.get(os.getpid())


class ClosedAtFork:
    """Guards a SQLite connection: a fork waits until it is idle, and closes it first.

    SQLite keeps its file locks for the whole process. A child that inherits any open connection to a file believes
    that it holds them, and silently loses what it writes there.
    """

    def __init__(self, close: Callable[[], object]) -> None:
        self._close = close
        self._lock = PerProcess(threading.RLock)
        self._pid = os.getpid()
        _guards.add(self)

    @contextmanager
    def using(self, timeout: float = -1) -> Iterator[None]:
        """Keep other threads and forks out. Raises TimeoutError."""
        lock = self._lock.get()
        if not lock.acquire(timeout=timeout):
            raise TimeoutError("database is locked")
        try:
            if self._pid != os.getpid():  # after a fork by C code, closing it first thing is the next best
                self._pid = os.getpid()
                self._close()
            yield
        finally:
            lock.release()


_guards: weakref.WeakSet[ClosedAtFork] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    held: list[Any] = []
    _forking.held = held
    for guard in sorted(_guards, key=id):
        held.append(lock := guard._lock.get())
        lock.acquire()
        guard._close()


def _after_fork() -> None:
    for lock in vars(_forking).pop("held", ()):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)
