"""Heartbeats in the store: one list by time, in which each process replaces its own, and a record of recent counts."""

import os

import msgspec

from unijob._features.base import digest
from unijob._timings import timings
from unijob.store.base import HELD, Store

MINUTES = 60
"""How many minutes of counts are kept."""


class Running(msgspec.Struct):
    id: str
    job: str
    queue: str
    attempt: int
    began: float
    flow: str | None = None


class Beat(msgspec.Struct, kw_only=True):
    host: str
    pid: int
    parent: int | None = None
    """For a process of a stock worker's pool, which tells only of its runs."""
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
        self._store, self._list, self._counts = store, f"{HELD}workers:{scope}", f"throughput:{scope}"

    def replace(self, old: str | None, beat: Beat | None) -> str | None:
        """Returns the new entry."""
        entry = None
        self._store.vet()
        with self._store.unsynced():
            if beat:
                beat.heard = self._store.now()
                self._store.add_entry(
                    self._list, entry := _stamp(beat.heard) + os.urandom(6).hex(), msgspec.json.encode(beat)
                )
            if old:
                self._store.remove_entry(self._list, old)
        return entry

    def forget_the_dead(self) -> None:
        self._store.read(self._counts)  # which compares the clocks
        for entry, _ in self._store.entries(self._list, until=self._oldest_alive()):
            self._store.remove_entry(self._list, entry)

    def alive(self) -> list[Beat]:
        if not self._store.exists():
            return []
        self._store.read(self._counts)
        beats = (
            msgspec.json.decode(data, type=Beat) for _, data in self._store.entries(self._list, self._oldest_alive())
        )
        return list({(beat.host, beat.pid): beat for beat in beats}.values())

    def count(self, succeeded: int, failed: int) -> None:
        def add(old: bytes | None) -> tuple[bytes, float, None]:
            now = int(self._store.now() // 60)
            minutes = {minute: counts for minute, counts in _decode(old).items() if minute > now - MINUTES}
            before = minutes.get(now, (0, 0))
            return msgspec.json.encode(minutes | {now: (before[0] + succeeded, before[1] + failed)}), MINUTES * 60, None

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
