"""One key of a limit, as the store records it: who runs, who is next, and who waits."""

import os
from collections.abc import Callable
from typing import TypeVar

import msgspec

from unijob._timings import timings
from unijob.store.base import Store

T = TypeVar("T")

_KEPT = 7 * 24 * 3600.0  # in use, a record has to outlast any outage


class Lease(msgspec.Struct):
    job: str
    until: float
    doubted: float | None = None


class Promise(msgspec.Struct):
    what: str
    until: float


class Semaphore(msgspec.Struct):
    version: str = ""
    running: dict[str, Lease] = {}
    """By holder: its machine, its process and its run."""
    woken: dict[str, Promise] = {}
    """By job: a slot is kept for one that is on its way from a waitlist. `what` is that waitlist and its entry."""
    watches: dict[str, Promise] = {}
    """By waitlist: the id of the message that comes back to wake it."""
    admitted: dict[str, float] = {}
    """By job, for `on_conflict="discard"`: until when it counts as waiting."""

    def expire(self, at: float) -> None:
        # After the store has been down, every lease has run out. So one is first marked, and its holder may renew it.
        for lease in self.running.values():
            lease.doubted = lease.doubted or (at if lease.until < at else None)
        since = at - timings.slot_grace
        self.running = {name: each for name, each in self.running.items() if (each.doubted or at) > since}
        self.woken = {id: each for id, each in self.woken.items() if each.until > at}
        self.watches = {line: each for line, each in self.watches.items() if each.until > at}
        self.admitted = {id: until for id, until in self.admitted.items() if until > at}


def change(store: Store, key: str, function: Callable[[Semaphore], T]) -> T:
    """Every call writes, so one that read the waitlist too early loses to whoever has joined it since."""

    def apply(old: bytes | None) -> tuple[bytes, float, T]:
        state = msgspec.json.decode(old, type=Semaphore) if old else Semaphore()
        state.expire(now := store.now())
        value = function(state)
        state.version = os.urandom(8).hex()
        promised = max([*state.admitted.values(), now + 60]) - now
        return msgspec.json.encode(state), max(promised, _KEPT if state.running else 0), value

    return store.change(f"limit:{key}", apply)
