"""What a store provides: records that change atomically and expire, and ordered maps.

A record is a value under a key. An ordered map has a name, and holds data under keys that are called entries, in the
order of those. The maps hold waiting jobs, and also flows, cancels, heartbeats and a host's failed jobs.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from unijob import _clock
from unijob.errors import StoreError
from unijob.store.presence import Presence

T = TypeVar("T")

FORMAT = 1
HELD = "held:"
"""The prefix of every map that is not the waitlist of a limit or a rate. Only those count as blocked jobs."""

_COMPARE_EVERY = 30.0
_CLOSE_ENOUGH = 1.0
_BATCH_BYTES = 1_000_000
_BATCH_ENTRIES = 250


def in_batches(entries: Mapping[str, bytes]) -> Iterator[list[tuple[str, bytes]]]:
    """Split the entries into lists that are each small enough for one request."""
    batch, size = [], 0
    for entry in entries.items():
        batch.append(entry)
        size += len(entry[1])
        if size > _BATCH_BYTES or len(batch) == _BATCH_ENTRIES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Store(ABC):
    """The state that all processes share. Every method may raise `StoreError`."""

    name: str
    scope = ""
    """What tells this application's limits and schedules from those of others that imply the same store."""
    presence = Presence()
    """How a process that cannot renew its leases still shows that it lives."""
    skew = 0.0
    """How far the server's clock is ahead of this machine's, in seconds."""
    outage: tuple[float, str] = (-math.inf, "")
    """Until when, by `time.monotonic`, the store is known not to answer, and why. A worker's view keeps it."""
    _vetted = False
    _compared = (-math.inf, 0.0)

    @abstractmethod
    def peek(self, key: str) -> bytes | None:
        """Read a record without creating the store first."""

    @abstractmethod
    def _swap(self, key: str, old: bytes | None, new: bytes, seconds: float | None) -> bool:
        """Write `new` if the record is still `old`, and return whether it was. `seconds` is as for `change`."""

    @abstractmethod
    def add_entry(self, name: str, entry: str, data: bytes) -> None:
        """Add a new entry to a map. A map's entries are ASCII and of one length, and they never expire."""

    @abstractmethod
    def add_entries(self, name: str, entries: Mapping[str, bytes]) -> None:
        """Add many entries to a map. One that is there already stays as it is."""

    @abstractmethod
    def remove_map(self, name: str) -> None:
        """Delete a map with all its entries."""

    @abstractmethod
    def first_entries(self, name: str, most: int, after: str = "") -> list[tuple[str, bytes]]:
        """Return the first entries that sort after `after`, each with its data."""

    @abstractmethod
    def remove_entry(self, name: str, entry: str) -> None:
        """Remove an entry from a map, if it is there."""

    @abstractmethod
    def count_entries(self, name: str | None = None) -> int:
        """Count the entries of one map or, without a name, of all the maps that do not start with `HELD`."""

    @abstractmethod
    def map_names(self) -> list[str]:
        """Return the names of the maps that do not start with `HELD`."""

    @abstractmethod
    def destroy(self) -> None:
        """Delete all that is under this store's prefix."""

    def exists(self) -> bool:
        """Return False where merely looking into the store would create a file."""
        return True

    def unsynced(self) -> AbstractContextManager[object]:
        """Return a context in which this thread's writes need not outlast a power cut."""
        return nullcontext()

    def missing_rights(self) -> list[str]:
        """Return a sentence on each right that the server's user needs and lacks."""
        return []

    def risks(self) -> list[str]:
        """Return a sentence on each way in which the server may lose what is stored, with its remedy."""
        self.vet()
        return []

    def read(self, key: str) -> bytes | None:
        self.vet()
        self._compare_clocks()
        return self.peek(key)

    def entry(self, name: str, entry: str) -> bytes | None:
        """Return the data of one entry. Its last character must not be all that tells it from the one before."""
        return dict(self.first_entries(name, 1, entry[:-1])).get(entry)

    def entries(self, name: str, after: str = "", until: str = "~", page: int = 200) -> Iterator[tuple[str, bytes]]:
        """Yield the entries between `after` and `until`, reading a page at a time."""
        while True:
            found = self.first_entries(name, page, after)
            for after, data in found:
                if after > until:
                    return
                yield after, data
            if len(found) < page:
                return

    def now(self) -> float:
        """Return the time by the server's clock, so that a machine with a wrong one cannot upset the others."""
        return _clock.now().timestamp() + self.skew

    def scoped(self, name: str) -> str:
        return f"{self.scope} {name}" if self.scope else name

    def change(self, key: str, function: Callable[[bytes | None], tuple[bytes, float | None, T]]) -> T:
        """Replace a record atomically. If another writer comes first, `function` is called again.

        `function` gets the old record, and returns the new one, its seconds to live, and a value for this method to
        return. With 0 seconds, the record is deleted. With None it lasts until it is changed, which a record must if
        jobs depend on it: a full Redis may evict any key that has a time to live.
        """
        while True:
            old = self.read(key)
            new, seconds, value = function(old)
            if seconds == 0 and old is None:
                return value
            if self._swap(key, old, new, seconds):
                return value

    def change_busy(self, key: str, function: Callable[[bytes | None], tuple[bytes, float | None, T]]) -> T:
        """This is `change`, for a record that this process changes again and again.

        A store may spare the reading. It then calls `function` with a record that can be out of date, and discards
        what that returns if it was.
        """
        return self.change(key, function)

    def vet(self) -> None:
        """Create the store if it is new, and refuse one that a later release has written."""
        until, why = self.outage
        if time.monotonic() < until:
            raise StoreError(why)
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
        """Measure `skew` now and then, and whenever this machine's clock has stepped."""
        now = time.monotonic()
        then, wall_then = self._compared
        stepped = abs(time.time() - wall_then - (now - then)) > _CLOSE_ENOUGH
        if not stepped and now - then <= _COMPARE_EVERY:
            return
        theirs = self._server_time()
        if not theirs:
            return
        skew, took = theirs - time.time(), time.monotonic() - now
        # A small difference may be only the time that the request took.
        self.skew = skew if abs(skew) > _CLOSE_ENOUGH + took else 0
        self._compared = time.monotonic(), time.time()

    def _server_time(self) -> float | None:
        """Return the server's time, or None for a store on this machine or one that does not tell."""
        return None

    def _create(self) -> None:
        """Make what the store needs on its server."""
