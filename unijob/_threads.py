"""Work that goes on in the background, such as renewing a lease."""

import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from unijob._fork import between_forks
from unijob._runtime import runtime
from unijob._timings import timings
from unijob.errors import BrokerError, StoreError

log = logging.getLogger("unijob")

T = TypeVar("T")

_LONGEST_IDLE = 5.0


Scope = Callable[[], AbstractContextManager[object]]


@dataclass
class Scopes:
    """What each integration does about the threads that it does not start itself, by the integration's name."""

    of_background_threads: dict[str, Scope] = field(default_factory=dict)
    """They stand around the life of each, to give it its own database connections."""
    of_coroutines: dict[str, Scope] = field(default_factory=dict)
    """They stand around a coroutine outside a run, to prepare the thread that will make its queries."""


@contextmanager
def around_a_coroutine() -> Iterator[None]:
    """Stand around the application's coroutine that has a job's carried values, but is outside its run's hooks."""
    with ExitStack() as entered:
        for scope in list(runtime[Scopes].of_coroutines.values()):
            entered.enter_context(scope())
        yield


@contextmanager
def in_the_background() -> Iterator[None]:
    """Stand around the life of a thread that may call the application's code, such as a hook or a route."""
    with ExitStack() as entered:
        with between_forks():
            for scope in list(runtime[Scopes].of_background_threads.values()):
                entered.enter_context(scope())
        yield


class Periodic:
    """A thread that calls a function every so many seconds. It logs an outage once, and keeps trying."""

    def __init__(self, what: str, function: Callable[[], object], seconds: float) -> None:
        self._what, self._function, self._seconds = what, function, seconds
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name=f"unijob: {what}", daemon=True)
        self.failing = False

    def start(self, *, at_once: bool = False) -> Self:
        self._at_once = at_once
        self._thread.start()
        return self

    def stop(self, patience: float | None = None) -> None:
        self._stopped.set()
        self._thread.join(patience)

    __enter__ = start

    def __exit__(self, *error: object) -> None:
        self.stop()

    def run_once(self) -> None:
        with between_forks():
            try:
                self._function()
                self.failing = False
            except Exception as error:
                if not self.failing:
                    unexpected = not isinstance(error, BrokerError | StoreError)
                    log.warning("%s failed, and is tried again. %s", self._what, error, exc_info=unexpected)
                self.failing = True

    def _repeat(self) -> None:
        pid = os.getpid()
        with in_the_background():
            if self._at_once:
                self.run_once()
            while not self._stopped.wait(timings.reconnect if self.failing else self._seconds):
                if os.getpid() != pid:  # under gevent this is a greenlet, which a forked child inherits
                    return
                self.run_once()


class BoundedThreads:
    """At most so many threads, for calls that may hang. Calls take turns in the order in which they came.

    The standard executor will not do: it keeps a call that was given up, and waits for a hung one at exit.
    """

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = name, most
        self._changed = threading.Condition()
        self._waiting: OrderedDict[Future[Any], Callable[[], object]] = OrderedDict()
        self._threads = 0
        self._idle = 0

    def call(self, function: Callable[[], T], seconds: float) -> T:
        """Raises TimeoutError after so many seconds. A call that has not begun by then is never made."""
        future: Future[T] = Future()
        try:
            with self._changed:
                self._waiting[future] = function
                self._changed.notify()
                if len(self._waiting) > self._idle and self._threads < self._most:
                    threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                    self._threads += 1
            return future.result(seconds)
        finally:
            with self._changed:
                self._waiting.pop(future, None)

    def _serve(self) -> None:
        while call := self._next_call():
            future, function = call
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    def _next_call(self) -> tuple[Future[Any], Callable[[], object]] | None:
        """None ends a thread that has had nothing to do for a while."""
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._waiting, _LONGEST_IDLE)
            self._idle -= 1
            if self._waiting:
                return self._waiting.popitem(last=False)
            self._threads -= 1
            return None
