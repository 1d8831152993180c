"""Raising JobCancelled in one run, and in no other."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn, Self, TypeVar

from unijob._execute.deadline import SOON, is_green, raise_in_thread
from unijob._fork import PerProcess
from unijob._serialization.envelope import Envelope
from unijob.errors import JobCancelled

T = TypeVar("T")

SIGNAL: Any = getattr(signal, "SIGURG", None)
"""It makes a main thread look at its runs, also from inside a blocking call. A process without a handler ignores it."""

_runs = PerProcess[set["Interrupt"]](set)


def runs() -> list["Interrupt"]:
    """Those that are going on in this process, or in its job processes."""
    return list(_runs.get())


class Interrupt:
    """Any thread may request it. It rings once, so that the job can clean up undisturbed."""

    def __init__(self, envelope: Envelope) -> None:
        self.envelope = envelope
        self.began = time.time()
        self.requested = False
        self.rung = False
        self._raised = False
        self.on_request: list[Callable[[], object]] = []
        self._inside: list[int] = []
        """The thread that is inside the job's own code. Whoever pops it decides whether the error is raised there."""

    def __enter__(self) -> Self:
        self._runs = _runs.get()
        self._runs.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        self._runs.discard(self)

    def call(self, function: Callable[[], T]) -> T:
        """Call `function`, and raise JobCancelled in it at a request."""
        if self.rung:
            return function()
        self._greenlet = sys.modules["gevent"].getcurrent() if is_green() and "gevent" in sys.modules else None
        thread = threading.get_ident()
        self._signalled = thread == threading.main_thread().ident and listen()
        try:
            self._inside = [thread]
            if self.requested:
                self._ring()
            return function()
        finally:
            try:
                self._inside.pop()
            except IndexError:
                while self.requested and not self._raised:  # let it land here, and not in the code after the job
                    time.sleep(SOON)

    def request(self) -> None:
        is_first = not self.requested
        self.requested = True
        if is_first:
            for callback in tuple(self.on_request):
                callback()
        inside = self._inside
        thread = inside[:1]  # a copy, since the job's thread may empty the list at any moment
        if self.rung or not thread:
            return
        if thread == [threading.get_ident()]:
            self._ring()
        elif self._greenlet:
            sys.modules["gevent"].get_hub().loop.run_callback_threadsafe(self._throw)
        elif is_green():
            return
        elif self._signalled:
            signal.pthread_kill(thread[0], SIGNAL)
        else:
            try:
                inside.pop()
            except IndexError:
                return
            self.rung = True
            raise_in_thread(thread[0], JobCancelled)
            self._raised = True

    def mark_rung(self) -> None:
        self.rung = True

    def _ring(self) -> NoReturn:
        self.rung = self._raised = True
        raise JobCancelled

    def _throw(self) -> None:
        if self._inside and not self.rung:
            self.rung = True
            self._greenlet.throw(JobCancelled())  # type: ignore[union-attr]


def on_signal(number: int = 0, frame: object = None) -> None:
    for each in runs():
        if each.requested:
            each.request()


@cache
def listen(handler: Callable[[int, Any], None] = on_signal) -> bool:
    """Handle the signal, unless the application does. Returns whether a handler of ours is in place."""
    if SIGNAL and signal.getsignal(SIGNAL) == signal.SIG_DFL:
        signal.signal(SIGNAL, handler)
    return bool(SIGNAL) and getattr(signal.getsignal(SIGNAL), "__name__", "") == "on_signal"
