"""Heartbeats in the store: a map by time, in which each process replaces its own, and a record of recent counts."""

import os

import msgspec

from unijob._features.base import digest
from unijob._timings import timings
from unijob.store.base import HELD, Store

MINUTES = 60
"""How many minutes of counts are kept."""


class Running(msgspec.Struct):
    """A run that has lasted long enough to be shown."""

    id: str
    job: str
    queue: str
    attempt: int
    began: float
    flow: str | None = None


class Beat(msgspec.Struct, kw_only=True):
    """What one process last said of itself."""

    host: str
    pid: int
    parent: int | None = None
    """It is set for a process of a stock worker's pool, which tells only of its runs."""
    backend: str
    stock: bool = True
    queues: list[str] | None = None
    slots: int | None = None
    started: float = 0
    heard: float = 0
    runs: list[Running] = []


class Heartbeats:
    def __init__(self, store: Store) -> None:
        scope = digest(store.scoped(""))[:8]
        self._store, self._beats, self._counts = store, f"{HELD}workers:{scope}", f"throughput:{scope}"

    def replace(self, old: str | None, beat: Beat | None) -> str | None:
        """Write a beat in place of the old entry, and return the new entry."""
        entry = None
        self._store.vet()
        with self._store.unsynced():
            if beat:
                beat.heard = self._store.now()
                entry = _stamp(beat.heard) + os.urandom(6).hex()
                self._store.add_entry(self._beats, entry, msgspec.json.encode(beat))
            if old:
                self._store.remove_entry(self._beats, old)
        return entry

    def forget_the_dead(self) -> None:
        self._store.read(self._counts)  # which compares the clocks
        for entry, _ in self._store.entries(self._beats, until=self._oldest_alive()):
            self._store.remove_entry(self._beats, entry)

    def alive(self) -> list[Beat]:
        if not self._store.exists():
            return []
        self._store.read(self._counts)  # which compares the clocks
        latest = {}  # a process has two entries while it replaces one
        for _, data in self._store.entries(self._beats, self._oldest_alive()):
            beat = msgspec.json.decode(data, type=Beat)
            latest[beat.host, beat.pid] = beat
        return list(latest.values())

    def count(self, succeeded: int, failed: int) -> None:
        def add(old: bytes | None) -> tuple[bytes, float, None]:
            now = int(self._store.now() // 60)
            minutes = {minute: counts for minute, counts in _decode(old).items() if minute > now - MINUTES}
            succeeded_before, failed_before = minutes.get(now, (0, 0))
            minutes[now] = succeeded_before + succeeded, failed_before + failed
            return msgspec.json.encode(minutes), MINUTES * 60, None

        with self._store.unsynced():
            self._store.change(self._counts, add)

    def throughput(self) -> list[tuple[int, int]]:
        """The runs that succeeded and that failed in each of the last minutes, oldest first."""
        minutes = _decode(self._store.read(self._counts) if self._store.exists() else None)
        now = int(self._store.now() // 60)
        return [minutes.get(minute, (0, 0)) for minute in range(now - MINUTES + 1, now + 1)]

    def _oldest_alive(self) -> str:
        return _stamp(self._store.now() - timings.lease)


def _decode(stored: bytes | None) -> dict[int, tuple[int, int]]:
    return msgspec.json.decode(stored or b"{}", type=dict[int, tuple[int, int]])


def _stamp(at: float) -> str:
    return f"{int(at * 1000):015d}"
