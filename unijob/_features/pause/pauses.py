"""Which queues are paused, and which have jobs set aside: one record in the store, and each process's view of it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property

import msgspec

from unijob._features.base import digest
from unijob._features.view import View
from unijob.errors import StoreError
from unijob.store.base import Store

_WILDCARDS = frozenset("*?[")
_MOST_ANSWERS = 10_000  # a stock worker may meet any number of queues


class Aside(msgspec.Struct):
    """A waitlist of jobs that a stock worker has taken from a paused queue."""

    backend: str
    queue: str
    caught_up_at: float | None = None
    """When the first of them was back at a worker, with none left in the store. Later jobs are all behind them."""

    def precedes(self, due: float) -> bool:
        """Return whether the jobs in this waitlist come before one that fell due then."""
        return due < (self.caught_up_at or math.inf)


class State(msgspec.Struct, dict=True):
    rules: list[tuple[str, bool]] = []
    """Globs, and whether each pauses. The last that matches a queue decides."""
    aside: dict[str, Aside] = {}
    """By the waitlist's name."""
    lasting: bool = False
    """Whether it was stored without a time to live. 0.3.0 gave it one, which let a full Redis evict it."""

    def is_paused(self, queue: str) -> bool:
        if not self.rules:
            return False
        answer = self._answers.get(queue)
        if answer is None:
            if len(self._answers) > _MOST_ANSWERS:
                self._answers.clear()
            answer = self._answers[queue] = self._decide(queue)
        return answer

    def add_rule(self, glob: str, *, pauses: bool) -> None:
        """Add a rule, and drop those that no longer decide anything."""
        self.rules = [rule for rule in self.rules if not _covers(glob, rule[0])]
        if pauses or _has_wildcards(glob) or self._decide(glob):
            self.rules.append((glob, pauses))
        while self.rules and not self.rules[0][1]:
            del self.rules[0]
        self._answers.clear()

    def _decide(self, queue: str) -> bool:
        for glob, pauses in reversed(self.rules):
            if _matches(queue, glob):
                return pauses
        return False

    @cached_property
    def _answers(self) -> dict[str, bool]:
        return {}


def _has_wildcards(glob: str) -> bool:
    return not _WILDCARDS.isdisjoint(glob)


def _matches(queue: str, glob: str) -> bool:
    return fnmatchcase(queue, glob) if _has_wildcards(glob) else queue == glob


def _covers(new: str, old: str) -> bool:
    """Return True only if the new glob surely matches every queue that the old one does."""
    if new in (old, "*"):
        return True
    if not _has_wildcards(old):
        return _matches(old, new)
    # The old glob can be matched as text only where nothing but a star can stand for one of its wildcards.
    return "?" not in new and "[" not in new + old and _matches(old, new)


class Pauses(View):
    subject = "pauses"

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._key = f"pauses:{digest(store.scoped(''))[:8]}"
        self.state = State()
        self._decoded: tuple[bytes | None, State] = None, self.state
        self._unpaused: tuple[State, Sequence[str], Sequence[str]] = self.state, (), ()

    def read(self) -> State:
        """Return the state as it is now. Raises `StoreError`."""
        return self._keep(self.store.read(self._key) if self.store.exists() else None)

    def still_paused(self, queue: str) -> bool:
        """Return whether a queue is paused. The view may have missed a resume, so a yes is checked with the store."""
        return self.state.is_paused(queue) and self.read().is_paused(queue)

    def unpaused(self, queues: Sequence[str]) -> Sequence[str]:
        """Return the queues that are not paused. A worker asks for each job, so the answer is kept."""
        state = self.state
        if not state.rules:
            return queues
        for_state, for_queues, answer = self._unpaused
        if for_state is not state or for_queues is not queues:
            answer = tuple(queue for queue in queues if not state.is_paused(queue))
            self._unpaused = state, queues, answer
        return answer

    def change(self, function: Callable[[State], object]) -> None:
        def apply(old: bytes | None) -> tuple[bytes, float | None, bytes | None]:
            state = _decode(old)
            function(state)
            if not (state.rules or state.aside):
                return b"{}", 0, None
            state.lasting = True
            new = msgspec.json.encode(state)
            return new, None, new

        self._keep(self.store.change(self._key, apply))

    def _read(self) -> None:
        stored = self.store.peek(self._key)
        state = self._keep(stored)
        if stored and not state.lasting:
            with suppress(StoreError):  # the reading holds, even if the store takes no writes
                self.change(lambda state: None)

    def _keep(self, stored: bytes | None) -> State:
        """The state stays the same object while the record does not change, and so do its answers."""
        known, state = self._decoded
        if stored != known:
            state = _decode(stored)
            self._decoded = stored, state
        self.state = state
        return state


def _decode(stored: bytes | None) -> State:
    return msgspec.json.decode(stored, type=State) if stored else State()
