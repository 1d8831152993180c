"""Which queues are paused, and which have jobs set aside: one record in the store, and each process's view of it."""

import math
from collections.abc import Callable
from fnmatch import fnmatchcase

import msgspec

from unijob._features.base import digest
from unijob._features.view import View
from unijob.store.base import Store

_FOR_GOOD = 100 * 365 * 86_400.0


class Aside(msgspec.Struct):
    """A waitlist of jobs that a stock worker has taken from a paused queue."""

    backend: str
    queue: str
    caught_up_at: float | None = None
    """When the first of them was back at a worker, with none left in the store. Later jobs are all behind them."""

    def precedes(self, due: float) -> bool:
        return due < (self.caught_up_at or math.inf)


class State(msgspec.Struct):
    rules: list[tuple[str, bool]] = []
    """Globs, and whether each pauses. The last that matches a queue decides."""
    aside: dict[str, Aside] = {}
    """By the waitlist's name."""

    def is_paused(self, queue: str) -> bool:
        return next((pauses for glob, pauses in reversed(self.rules) if fnmatchcase(queue, glob)), False)

    def add_rule(self, glob: str, *, pauses: bool) -> None:
        def replaced(old: str) -> bool:
            return old == glob or (fnmatchcase(old, glob) and not ("*" in old and "?" in glob) and "[" not in old)

        self.rules = [*(rule for rule in self.rules if not replaced(rule[0])), (glob, pauses)]
        while self.rules and not self.rules[0][1]:
            del self.rules[0]


class Pauses(View):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._key = f"pauses:{digest(store.scoped(''))[:8]}"
        self.state = State()

    def read(self) -> State:
        """As it is now. Raises `StoreError`."""
        self.state = _decode(self.store.read(self._key) if self.store.exists() else None)
        return self.state

    def change(self, function: Callable[[State], object]) -> None:
        def apply(old: bytes | None) -> tuple[bytes, float, State]:
            function(state := _decode(old))
            return msgspec.json.encode(state), _FOR_GOOD, state

        self.state = self.store.change(self._key, apply)

    def _read(self) -> None:
        self.state = _decode(self.store.peek(self._key))


def _decode(stored: bytes | None) -> State:
    return msgspec.json.decode(stored, type=State) if stored else State()
