"""One thread that keeps the time for all runs which have no signal to do so."""

import math
import threading
import time
from collections.abc import Callable

from unijob._fork import PerProcess


class Alarms:
    def __init__(self) -> None:
        self._due: dict[Callable[[], None], float] = {}
        self._next = math.inf
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_time, name="unijob: timeouts", daemon=True).start()

    def set(self, ring: Callable[[], None], at: float) -> None:
        with self._changed:
            self._due[ring] = at
            if at < self._next:
                self._changed.notify()

    def clear(self, ring: Callable[[], None]) -> None:
        """It may be about to ring all the same."""
        self._due.pop(ring, None)

    def _keep_time(self) -> None:
        while True:
            with self._changed:
                due, now = self._due.copy(), time.monotonic()
                self._next = min(due.values(), default=math.inf)
                if self._next > now:
                    self._changed.wait(min(self._next - now, threading.TIMEOUT_MAX))
            for ring, at in due.items():
                if at <= now and self._due.pop(ring, None) is not None:
                    ring()


alarms = PerProcess(Alarms)
