"""Counting a whole failed set by job and error, in memory that does not grow with the number of its jobs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from typing import NamedTuple

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Inspecting, implements
from unijob._admin import failed
from unijob._admin.failed import UNREADABLE, FailedJob, Selection
from unijob._admin.status import counts_of
from unijob._features.cancel.requests import names_of
from unijob._serialization.parked import Parked

LISTED = 50
"""So many of a group's newest jobs are kept."""

Position = tuple[datetime, str]
"""A job's place among the failed ones is the time of its failure, and its id."""


class Group(NamedTuple):
    """The parked jobs that have one name and one class of error."""

    job: str
    error: str
    size: int
    latest: Parked


class _Kind(NamedTuple):
    """What a filter can ask about."""

    job: str | None
    queue: str
    error: str


@dataclass
class _Pile:
    """What is kept of the jobs of one kind."""

    latest: Parked
    size: int = 0
    newest: list[FailedJob] = field(default_factory=list)

    def add(self, parked: Parked) -> None:
        self.size += 1
        if parked.failed_at > self.latest.failed_at:
            self.latest = parked
        self.newest.append(FailedJob.of(parked))
        if len(self.newest) == 2 * LISTED:
            self.newest = _newest(self.newest)


class Tally:
    """One reading of a failed set, which then answers any filter. With `before`, it covers only the older jobs."""

    def __init__(self, adapter: Adapter, before: Position | None = None) -> None:
        self._adapter, self._before = adapter, before
        self._piles: dict[_Kind, _Pile] = {}
        self._sizes: dict[str, int | None] = {}
        self.seen = 0
        """How many records have been read. Another thread may watch it grow."""

    def read(self) -> None:
        self._sizes = self._sizes_now()
        failed.read(self._adapter, self._add)

    def has_changed(self) -> bool:
        """Ask the broker for its counts, which costs little. A set that fits one page is as cheap to read again."""
        return self.seen <= failed.PAGE or not self._sizes or self._sizes != self._sizes_now()

    @property
    def expected(self) -> int:
        """How many records the broker had when the reading began, as far as it could tell."""
        return sum(size or 0 for size in self._sizes.values())

    def groups(self, selection: Selection) -> list[Group]:
        """Return the selected groups, the largest first. A job counts under today's name."""
        groups: dict[tuple[str, str], Group] = {}
        for kind, pile in self._selected(selection):
            job = names_of(kind.job)[0] if kind.job else UNREADABLE
            so_far = groups.get((job, kind.error), Group(job, kind.error, 0, pile.latest))
            latest = max(so_far.latest, pile.latest, key=lambda each: each.failed_at)
            groups[job, kind.error] = Group(job, kind.error, so_far.size + pile.size, latest)
        return sorted(groups.values(), key=lambda group: (-group.size, group.job, group.error))

    def newest(self, selection: Selection) -> list[FailedJob]:
        """Return the first `LISTED` of the selected jobs, newest first."""
        return _newest(chain.from_iterable(pile.newest for _, pile in self._selected(selection)))

    def _add(self, parked: Parked) -> None:
        self.seen += 1
        if self._before and (parked.failed_at, parked.id) >= self._before:
            return
        kind = _Kind(parked.job, parked.queue, parked.error.type)
        if kind not in self._piles:
            self._piles[kind] = _Pile(parked)
        self._piles[kind].add(parked)

    def _selected(self, selection: Selection) -> Iterator[tuple[_Kind, _Pile]]:
        return ((kind, pile) for kind, pile in self._piles.items() if selection.covers_kind(*kind))

    def _sizes_now(self) -> dict[str, int | None]:
        if not implements(self._adapter, Inspecting):
            return {}
        return {queue: counts.failed for queue, counts in counts_of(self._adapter).items()}


def _newest(jobs: Iterable[FailedJob]) -> list[FailedJob]:
    return sorted(jobs, key=lambda each: (each.failed_at, each.id), reverse=True)[:LISTED]
