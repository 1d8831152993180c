"""The store of inline, thread and a test's queue, whose jobs live in this process too."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from math import inf

from unijob import _clock
from unijob._fork import PerProcess
from unijob.store.base import HELD, Store


class MemoryStore(Store):
    name = "this process"

    def __init__(self) -> None:
        self._lock = PerProcess(threading.Lock)
        self._records: dict[str, tuple[bytes, float]] = {}
        self._waitlists: dict[str, list[tuple[str, bytes]]] = defaultdict(list)
        self._sweep_at = 1000

    def peek(self, key: str) -> bytes | None:
        value, expiry = self._records.get(key, (None, 0.0))
        return value if expiry > _clock.now().timestamp() else None

    def _swap(self, key: str, old: bytes | None, new: bytes, seconds: float | None) -> bool:
        with self._lock.get():
            if self.peek(key) != old:
                return False
            now = _clock.now().timestamp()
            self._records[key] = new, now + (inf if seconds is None else seconds)
            if len(self._records) > self._sweep_at:
                self._records = {key: each for key, each in self._records.items() if each[1] > now}
                self._sweep_at = 2 * len(self._records) + 1000
            return True

    def add_entry(self, waitlist: str, entry: str, data: bytes) -> None:
        self.add_entries(waitlist, {entry: data})

    def add_entries(self, waitlist: str, entries: Mapping[str, bytes]) -> None:
        with self._lock.get():
            waiters = self._waitlists[waitlist]
            for entry, data in entries.items():
                if not _has(waiters, at := bisect_left(waiters, (entry,)), entry):
                    waiters.insert(at, (entry, data))

    def first_entries(self, waitlist: str, most: int, after: str = "") -> list[tuple[str, bytes]]:
        with self._lock.get():
            waiters = self._waitlists.get(waitlist, [])
            return waiters[(at := bisect_left(waiters, (f"{after} ",))) : at + most]

    def remove_entry(self, waitlist: str, entry: str) -> None:
        with self._lock.get():
            if _has(waiters := self._waitlists[waitlist], at := bisect_left(waiters, (entry,)), entry):
                del waiters[at]
            if not waiters:
                del self._waitlists[waitlist]

    def remove_map(self, waitlist: str) -> None:
        with self._lock.get():
            self._waitlists.pop(waitlist, None)

    def count_entries(self, waitlist: str | None = None) -> int:
        return sum(len(self._waitlists.get(name, ())) for name in ([waitlist] if waitlist else self.map_names()))

    def map_names(self) -> list[str]:
        with self._lock.get():
            return sorted(name for name in self._waitlists if not name.startswith(HELD))

    def destroy(self) -> None:
        self._records.clear()
        self._waitlists.clear()


def _has(waiters: list[tuple[str, bytes]], at: int, entry: str) -> bool:
    return at < len(waiters) and waiters[at][0] == entry
