"""What a store provides: records that change atomically and expire, and waitlists in which jobs wait."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from unijob import _clock
from unijob.errors import StoreError

T = TypeVar("T")

FORMAT = 1
HELD = "held:"
"""Starts the waitlists that hold no blocked jobs: a host's delayed, running and parked ones, flows and the like."""

_COMPARE_EVERY = 30.0
_CLOSE_ENOUGH = 1.0


def in_batches(entries: Mapping[str, bytes]) -> Iterator[list[tuple[str, bytes]]]:
    """Each is small enough for one request."""
    batch, size = [], 0
    for entry in entries.items():
        batch.append(entry)
        if (size := size + len(entry[1])) > 1_000_000 or len(batch) == 250:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Store(ABC):
    """Every method may raise `StoreError`."""

    name: str
    scope = ""
    """What tells this application's limits and schedules from those of others that imply the same store."""
    skew = 0.0
    """How far the server's clock is ahead of this machine's, in seconds."""
    _vetted = False
    _compared = (-math.inf, 0.0)

    @abstractmethod
    def peek(self, key: str) -> bytes | None:
        """Read it without making the store first."""

    @abstractmethod
    def _swap(self, key: str, old: bytes | None, new: bytes, seconds: float | None) -> bool:
        """Write `new`, to last so long, if the record is still `old`."""

    @abstractmethod
    def add_entry(self, waitlist: str, entry: str, data: bytes) -> None:
        """Entries are ASCII and of one length, and a waitlist is in their order. Nothing in a waitlist expires."""

    @abstractmethod
    def add_entries(self, waitlist: str, entries: Mapping[str, bytes]) -> None:
        """An entry that is there already stays as it is."""

    @abstractmethod
    def remove_map(self, waitlist: str) -> None: ...

    @abstractmethod
    def first_entries(self, waitlist: str, most: int, after: str = "") -> list[tuple[str, bytes]]: ...

    @abstractmethod
    def remove_entry(self, waitlist: str, entry: str) -> None: ...

    @abstractmethod
    def count_entries(self, waitlist: str | None = None) -> int:
        """Without a name, those of all waitlists but the ones that start with `HELD`."""

    @abstractmethod
    def map_names(self) -> list[str]:
        """The names of those that do not start with `HELD`."""

    @abstractmethod
    def destroy(self) -> None:
        """Delete all that is under this store's prefix."""

    def exists(self) -> bool:
        """False where merely looking would make a file."""
        return True

    def unsynced(self) -> AbstractContextManager[object]:
        """Inside it, this thread's writes need not outlast a power cut."""
        return nullcontext()

    def risks(self) -> list[str]:
        self.vet()
        return []

    def read(self, key: str) -> bytes | None:
        self.vet()
        self._compare_clocks()
        return self.peek(key)

    def entry(self, waitlist: str, entry: str) -> bytes | None:
        """The data of one entry. Its last character must not be all that tells it from the one before."""
        return dict(self.first_entries(waitlist, 1, entry[:-1])).get(entry)

    def entries(self, waitlist: str, after: str = "", until: str = "~", page: int = 200) -> Iterator[tuple[str, bytes]]:
        """The entries between those two, a page at a time."""
        while True:
            found = self.first_entries(waitlist, page, after)
            for after, data in found:
                if after > until:
                    return
                yield after, data
            if len(found) < page:
                return

    def now(self) -> float:
        """The time by the server's clock, so that a machine with a wrong one cannot upset the others."""
        return _clock.now().timestamp() + self.skew

    def scoped(self, name: str) -> str:
        return f"{self.scope} {name}" if self.scope else name

    def change(self, key: str, function: Callable[[bytes | None], tuple[bytes, float, T]]) -> T:
        """`function` gives the new record, its seconds to live, and a value to return. A rival has it called again."""
        while True:
            new, seconds, value = function(old := self.read(key))
            if self._swap(key, old, new, seconds):
                return value

    def vet(self) -> None:
        if not self._vetted:
            self._create()
            if self.peek("format") is None:
                self._swap("format", None, b"%d" % FORMAT, None)
            if (found := self.peek("format")) != b"%d" % FORMAT:
                raise StoreError(
                    f"The store on {self.name} has format {found!r}, and this release reads {FORMAT}; upgrade unijob."
                )
            self._vetted = True

    def _compare_clocks(self) -> None:
        now, (then, wall_then) = time.monotonic(), self._compared
        stepped = abs(time.time() - wall_then - (now - then)) > _CLOSE_ENOUGH
        if (stepped or now - then > _COMPARE_EVERY) and (theirs := self._server_time()):
            skew, took = theirs - time.time(), time.monotonic() - now
            self.skew = skew if abs(skew) > _CLOSE_ENOUGH + took else 0
            self._compared = time.monotonic(), time.time()

    def _server_time(self) -> float | None:
        """None for a store on this machine, or one that does not tell."""
        return None

    def _create(self) -> None:
        """Make what the store needs on its server."""
