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
        self._maps: dict[str, list[tuple[str, bytes]]] = defaultdict(list)
        self._sweep_at = 1000

    def peek(self, key: str) -> bytes | None:
        value, expiry = self._records.get(key, (None, 0.0))
        return value if expiry > _clock.now().timestamp() else None

    def _swap(self, key: str, old: bytes | None, new: bytes, seconds: float | None) -> bool:
        with self._lock.get():
            if self.peek(key) != old:
                return False
            now = _clock.now().timestamp()
            if seconds == 0:
                self._records.pop(key, None)
                return True
            self._records[key] = new, now + (inf if seconds is None else seconds)
            if len(self._records) > self._sweep_at:  # each time that it has doubled, so the cost stays constant
                self._records = {key: each for key, each in self._records.items() if each[1] > now}
                self._sweep_at = 2 * len(self._records) + 1000
            return True

    def add_entry(self, name: str, entry: str, data: bytes) -> None:
        self.add_entries(name, {entry: data})

    def add_entries(self, name: str, entries: Mapping[str, bytes]) -> None:
        with self._lock.get():
            rows = self._maps[name]
            for entry, data in entries.items():
                at = bisect_left(rows, (entry,))
                if not _has(rows, at, entry):
                    rows.insert(at, (entry, data))

    def first_entries(self, name: str, most: int, after: str = "") -> list[tuple[str, bytes]]:
        with self._lock.get():
            rows = self._maps.get(name, [])
            at = bisect_left(rows, (f"{after} ",))
            return rows[at : at + most]

    def remove_entry(self, name: str, entry: str) -> None:
        with self._lock.get():
            rows = self._maps[name]
            at = bisect_left(rows, (entry,))
            if _has(rows, at, entry):
                del rows[at]
            if not rows:
                del self._maps[name]

    def remove_map(self, name: str) -> None:
        with self._lock.get():
            self._maps.pop(name, None)

    def count_entries(self, name: str | None = None) -> int:
        names = [name] if name else self.map_names()
        return sum(len(self._maps.get(each, ())) for each in names)

    def map_names(self) -> list[str]:
        with self._lock.get():
            return sorted(name for name in self._maps if not name.startswith(HELD))

    def destroy(self) -> None:
        self._records.clear()
        self._maps.clear()


def _has(rows: list[tuple[str, bytes]], at: int, entry: str) -> bool:
    return at < len(rows) and rows[at][0] == entry
