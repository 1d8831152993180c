"""The one guard against forks: what a process opens or locks, no other process uses.

A stock worker forks while unijob's threads are at work in it. The child has none of those threads, so a lock that one
of them held at that moment would stay locked there for ever.
"""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import FrameType
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_QUICK_ROUND = 0.1  # a round that has taken longer is waiting for a server, and the host's tasks must not wait with it
_LONGEST_WAIT = 5.0  # the forking thread may itself hold what the other one is waiting for
_PAUSE = 0.0005
# Inside these, a thread holds the lock of a module or of a stream, which the child is likely to need.
_LOCKING_MODULES = ("importlib._bootstrap", "_frozen_importlib", "logging")
# Before Python 3.12, it holds one lock for all instances while it computes, which may be to connect.
_LOCKING_PROPERTY = cached_property.__get__.__code__ if sys.version_info < (3, 12) else None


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
        lock = self.acquire(timeout)
        try:
            yield
        finally:
            lock.release()

    def acquire(self, timeout: float) -> "threading.RLock":
        """Begin what `using` does, without the cost of a generator. Release the lock that this returns."""
        lock = self._lock.get()
        if not lock.acquire(timeout=timeout):
            raise TimeoutError("database is locked")
        if self._pid != os.getpid():  # after a fork by C code, closing it first thing is the next best
            self._pid = os.getpid()
            try:
                self._close()
            except BaseException:
                lock.release()
                raise
        return lock


class _Activity:
    """What the threads of one process are doing. Each entry is under the id of its thread."""

    def __init__(self) -> None:
        self.rounds: dict[int, float] = {}
        """When each round of background work began."""
        self.forks: dict[int, list[Any]] = {}
        """The locks that each fork holds."""


_guards: weakref.WeakSet[ClosedAtFork] = weakref.WeakSet()
_activity = PerProcess(_Activity)


@contextmanager
def between_forks() -> Iterator[None]:
    """Do one round of background work. It does not begin during a fork, and a fork waits for it if it is quick."""
    activity, thread = _activity.get(), threading.get_ident()
    try:
        activity.rounds[thread] = time.monotonic()
        while activity.forks:
            del activity.rounds[thread]
            time.sleep(_PAUSE)
            activity.rounds[thread] = time.monotonic()
        yield
    finally:
        activity.rounds.pop(thread, None)


def _before_fork() -> None:
    activity = _activity.get()
    held = activity.forks[threading.get_ident()] = []
    while _in_a_quick_round(activity):
        time.sleep(_PAUSE)
    for guard in sorted(_guards, key=id):
        lock = guard._lock.get()
        lock.acquire()
        held.append(lock)
        guard._close()
    give_up = time.monotonic() + _LONGEST_WAIT
    while _another_holds_a_lock() and time.monotonic() < give_up:
        time.sleep(_PAUSE)


def _after_fork() -> None:
    for lock in _activity.get().forks.pop(threading.get_ident(), ()):
        lock.release()


def _in_a_quick_round(activity: _Activity) -> bool:
    rounds = activity.rounds.copy()
    rounds.pop(threading.get_ident(), None)
    return any(time.monotonic() - began < _QUICK_ROUND for began in rounds.values())


def _another_holds_a_lock() -> bool:
    """Whether another of unijob's threads holds one of Python's own. Their names all start with "unijob"."""
    ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("unijob")}
    ours.discard(threading.get_ident())
    if not ours:
        return False
    return any(_holds_a_lock(frame) for thread, frame in sys._current_frames().items() if thread in ours)


def _holds_a_lock(frame: FrameType | None) -> bool:
    while frame:
        if frame.f_globals.get("__name__") in _LOCKING_MODULES or frame.f_code is _LOCKING_PROPERTY:
            return True
        frame = frame.f_back
    return False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)
