"""Renewing the lease of a slot, at no cost to a job that ends before the first renewal.

Each long job gets a thread for that, so that a slow store delays no renewal by all the others.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from unijob._fork import PerProcess
from unijob._threads import Periodic
from unijob._timings import timings


class _Renewal:
    def __init__(self, what: str, renew: Callable[[], None]) -> None:
        self.what, self.renew = what, renew
        self.due_at = time.monotonic() + timings.renew
        self.thread: Periodic | None = None


class _Starter:
    """Starts the thread of each renewal that has come due."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.waiting: set[_Renewal] = set()
        Periodic("Starting to renew slots", self._start_due, timings.renew / 2).start()

    def _start_due(self) -> None:
        with self.lock:
            now = time.monotonic()
            for renewal in [renewal for renewal in self.waiting if renewal.due_at <= now]:
                renewal.thread = Periodic(renewal.what, renewal.renew, timings.renew).start(at_once=True)
                self.waiting.remove(renewal)


_starter = PerProcess(_Starter)


@contextmanager
def renewing(what: str, renew: Callable[[], None]) -> Iterator[None]:
    """Call `renew` at intervals while the block lasts, and never after it."""
    renewal, starter = _Renewal(what, renew), _starter.get()
    with starter.lock:
        starter.waiting.add(renewal)
    try:
        yield
    finally:
        with starter.lock:
            starter.waiting.discard(renewal)
        if renewal.thread:
            renewal.thread.stop()
