"""Work that goes on in the background, such as renewing a lease."""

import logging
import threading
from collections.abc import Callable
from typing import Self

from unijob._timings import timings
from unijob.errors import BrokerError, StoreError

log = logging.getLogger("unijob")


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
        try:
            self._function()
            self.failing = False
        except Exception as error:
            if not self.failing:
                unexpected = not isinstance(error, BrokerError | StoreError)
                log.warning("%s failed, and is tried again. %s", self._what, error, exc_info=unexpected)
            self.failing = True

    def _repeat(self) -> None:
        if self._at_once:
            self.run_once()
        while not self._stopped.wait(timings.reconnect if self.failing else self._seconds):
            self.run_once()
