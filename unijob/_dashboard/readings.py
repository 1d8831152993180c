"""Readings that may take long, such as counting 100,000 failed jobs.

Each runs in a thread, so that its page can say that it is under way. All visitors share it, and a slow one is
repeated seldom, so that pages which refresh themselves cost the broker little.
"""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, Protocol, TypeVar

from flask import current_app

from unijob._threads import in_the_background
from unijob.errors import UnijobError

log = logging.getLogger("unijob")

PATIENCE = 1.2
"""A page waits so many seconds for its readings."""

_QUICK = 0.25  # seconds; such a reading is repeated whenever something has changed
_REST = 10  # a slower one then rests for so many times its own duration
_REST_UNCHANGED = 100  # jobs may have been swapped for others, and left the counts as they were
_LEAST_REST_UNCHANGED = 60.0
_KEPT = 16


class Survey(Protocol):
    """What is read. Each object is read once."""

    def read(self) -> None: ...

    def has_changed(self) -> bool:
        """Tell, at little cost, whether another reading would find something else."""


S = TypeVar("S", bound=Survey)


class Reading(Generic[S]):
    """This repeats one survey when that is due, and keeps the latest."""

    def __init__(self, new_survey: Callable[[], S]) -> None:
        self._new_survey = new_survey
        self._idle = threading.Event()
        self._idle.set()
        self._took = 0.0
        self.complete: S | None = None
        """The latest survey that was read to its end."""
        self.under_way: S | None = None
        self.ended_at = 0.0
        self.is_outdated = False
        """Whether things are known to have changed since `complete` was read."""
        self.error: str | None = None

    @property
    def is_idle(self) -> bool:
        return self._idle.is_set()

    def start(self) -> None:
        self._idle.clear()
        threading.Thread(target=self._run, name="unijob: Reading for the dashboard", daemon=True).start()

    def wait(self, seconds: float) -> None:
        self._idle.wait(seconds)

    def _run(self) -> None:
        try:
            with in_the_background():
                if self._is_due():
                    self._read()
            self.error = None
        except UnijobError as error:
            self.complete, self.error = None, str(error)
        except Exception:
            log.exception("The dashboard could not read what a page needs.")
            self.complete, self.error = None, "This could not be read. The dashboard's log says why."
        finally:
            self.under_way = None
            self._idle.set()

    def _is_due(self) -> bool:
        if self.complete is None:
            return True
        age = time.time() - self.ended_at
        self.is_outdated = self.complete.has_changed()
        if self.is_outdated:
            return self._took < _QUICK or age > _REST * self._took
        return age > max(_REST_UNCHANGED * self._took, _LEAST_REST_UNCHANGED)

    def _read(self) -> None:
        began = time.monotonic()
        survey = self.under_way = self._new_survey()
        survey.read()
        self._took, self.ended_at = time.monotonic() - began, time.time()
        self.complete, self.is_outdated = survey, False


class Readings:
    """The latest readings of one dashboard."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_key: dict[Hashable, Reading[Any]] = {}

    def refresh(self, key: Hashable, new_survey: Callable[[], S]) -> Reading[S]:
        """Return the reading with that key, and have it brought up to date."""
        with self._lock:
            reading = self._by_key.pop(key, None) or Reading(new_survey)
            unused = [old for old, each in self._by_key.items() if each.is_idle]
            if len(self._by_key) >= _KEPT:
                if not unused:  # so that a broker that hangs cannot gather threads; the page will ask again
                    return reading
                del self._by_key[unused[0]]
            self._by_key[key] = reading
            if reading.is_idle:
                reading.start()
        return reading

    def forget(self) -> None:
        """Call this after an action, so that no page shows what it has changed as it was."""
        with self._lock:
            self._by_key.clear()


def readings() -> Readings:
    found: Readings = current_app.extensions["readings"]
    return found


def wait_for(every: Iterable[Reading[Any]]) -> None:
    give_up = time.monotonic() + PATIENCE
    for reading in every:
        reading.wait(max(give_up - time.monotonic(), 0))
