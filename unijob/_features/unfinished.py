"""Writes that the store could not take, and that this process goes on trying in the background."""

from collections.abc import Callable, Hashable
from contextlib import suppress

from unijob._fork import PerProcess
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import StoreError


class Unfinished:
    def __init__(self) -> None:
        self.writes: dict[Hashable, Callable[[], object]] = {}
        self._trying: Periodic | None = None

    def write(self, key: Hashable, write: Callable[[], object]) -> bool:
        """Call `write` now, and again later for as long as the store is down. Returns whether it is done."""
        try:
            write()
        except StoreError:
            self.writes[key] = write
            if not self._trying:
                self._trying = Periodic("Catching up with the store", self._try_again, timings.reconnect).start()
            return False
        return True

    def _try_again(self) -> None:
        for key, write in list(self.writes.items()):
            with suppress(StoreError):  # whoever needs the store logs its outage
                write()
                self.writes.pop(key, None)


unfinished = PerProcess(Unfinished)
