"""Raising JobTimeout in code that runs past its deadline."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import BuiltinFunctionType, FrameType
from typing import TypeVar

from unijob._adapter.capabilities import TimeoutLevel
from unijob._execute.alarms import alarms
from unijob.errors import JobTimeout

T = TypeVar("T")

SOON = 1e-4  # setitimer takes 0 as "never"
_FAR = 1e8  # and macOS takes no more than this

CLEAN_UP_TIME = 2.0
"""Seconds between JobTimeout and the kill, where a worker kills."""

GREEN_FIX = "Under eventlet a job cannot be stopped; use processes, threads or gevent."

deadlines: ContextVar[tuple[Deadline, ...]] = ContextVar("unijob.deadlines", default=())
"""Those of the runs that this code is part of. Inline, one job runs inside another."""


Watchdog = Callable[[float], AbstractContextManager[object]]
"""Kills the process if the block that it stands around lasts for more than so many seconds."""


def is_green() -> bool:
    return not isinstance(threading.get_ident, BuiltinFunctionType)


def timeout_level() -> TimeoutLevel:
    """What a deadline can do in this thread."""
    if is_green():
        # An error raised from outside would hit any greenlet, but gevent has timeouts of its own.
        return TimeoutLevel.PYTHON if "gevent" in threading.get_ident.__module__ else TimeoutLevel.NONE
    has_signals = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    return TimeoutLevel.INTERRUPTS if has_signals else TimeoutLevel.PYTHON


class Deadline:
    """The end of one run's time. It rings once, so that the job can clean up undisturbed."""

    def __init__(
        self, seconds: float, on_ring: Callable[[], object] | None = None, error: type[BaseException] = JobTimeout
    ) -> None:
        self._error = error
        self.at = time.monotonic() + seconds
        self.rung = False
        self._on_ring = on_ring

    def mark_rung(self) -> None:
        self.rung = True
        if self._on_ring:
            self._on_ring()

    def call(self, function: Callable[[], T]) -> T:
        """Call `function`, and raise JobTimeout in it when the time is up."""
        if self.rung:
            return function()
        if is_green():
            return self._with_gevent(function)
        alarm = timeout_level() is TimeoutLevel.INTERRUPTS
        return self._with_alarm(function) if alarm else self._with_timer(function)

    def _with_gevent(self, function: Callable[[], T]) -> T:
        """It interrupts only a job that waits. One that computes is left to the watchdog, if there is one."""
        from gevent import Timeout

        try:
            with Timeout(max(self.at - time.monotonic(), 0), self._error()):
                return function()
        finally:
            if time.monotonic() >= self.at:
                self.mark_rung()

    def _with_alarm(self, function: Callable[[], T]) -> T:
        # A process has one alarm, and an inline job's caller may be using it: theirs still rings on time.
        remaining, interval = signal.setitimer(signal.ITIMER_REAL, 0)
        theirs = time.monotonic() + remaining if remaining else None

        def ring(number: int, frame: FrameType | None) -> None:
            nonlocal theirs
            if theirs is None or theirs >= self.at:
                self.mark_rung()
                raise self._error
            theirs = theirs + interval if interval else None
            _arm(min(self.at, theirs or self.at))
            if callable(previous):
                previous(number, frame)

        previous = signal.signal(signal.SIGALRM, ring)
        try:
            try:
                _arm(min(self.at, theirs or self.at))
                return function()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        finally:  # a second block, since the alarm can ring in the first
            signal.signal(signal.SIGALRM, previous or signal.SIG_DFL)
            if theirs is not None:
                _arm(theirs, interval)

    def _with_timer(self, function: Callable[[], T]) -> T:
        thread = threading.get_ident()
        decided = threading.Lock()  # taken by whichever is first: the timer, or the end of the call
        raised: list[bool] = []

        def ring() -> None:
            if decided.acquire(blocking=False):
                self.mark_rung()
                raise_in_thread(thread, self._error)
                raised.append(True)

        timer = alarms.get()
        try:
            timer.set(ring, self.at)
            return function()
        finally:
            if decided.acquire(blocking=False):
                timer.clear(ring)
            else:
                while not raised:  # let the error land here, and not in the code that follows the job
                    time.sleep(SOON)


def raise_in_thread(thread: int, error: type[BaseException]) -> None:
    """It is raised once that thread runs Python code."""
    import ctypes

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))


def _arm(at: float, interval: float = 0) -> None:
    signal.setitimer(signal.ITIMER_REAL, min(max(at - time.monotonic(), SOON), _FAR), interval)
