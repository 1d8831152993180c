"""The failed set: reading it, and retrying or discarding its jobs."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import msgspec

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import FailedSet, Visit, parked_page, require
from unijob._admin.lock import exclusively
from unijob._config.settings import settings
from unijob._enqueue.routing import send_again
from unijob._middleware import installed
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import MissingKey, UnreadableMessage

PAGE = 200
UNREADABLE = "?"
"""Stands for the name of a message that holds no job."""

_LOOKED_UP = 50  # for more ids than that, reading every record once is faster on Redis


class Summary(NamedTuple):
    id: str
    job: str | None
    queue: str
    failed_at: str
    error: str

    @staticmethod
    def of(parked: Parked) -> "Summary":
        error = str(settings().keys.error_of(parked))
        return Summary(parked.id, parked.job, parked.queue, parked.failed_at.isoformat(), error)


@dataclass
class Removal:
    """What `retry` or `discard` has done so far, also when it is cut short."""

    done: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    missing: Collection[str] = ()


@dataclass(frozen=True)
class Selection:
    """Which parked jobs are meant. With nothing given, all are."""

    ids: Collection[str] = ()
    pattern: str | None = None
    queue: str | None = None
    error: str | None = None
    """The name of the error's class."""
    until: datetime | None = None

    def covers(self, parked: Parked) -> bool:
        return (
            (not self.ids or parked.id in self.ids)
            and (not self.pattern or fnmatchcase(parked.job or UNREADABLE, self.pattern))
            and self.queue in (None, parked.queue)
            and self.error in (None, parked.error.type)
            and (not self.until or parked.failed_at <= self.until)
        )


def every(adapter: Adapter, selection: Selection) -> list[Summary]:
    """Oldest first."""
    found: list[Summary] = []
    _sweep(adapter, selection, _noting(lambda parked: found.append(Summary.of(parked))))
    return sorted(found, key=lambda each: each.failed_at)


def page(adapter: Adapter, selection: Selection, after: str = "") -> tuple[list[Parked], str]:
    """The selected ones among about `PAGE` records, newest first, and the `after` of the next page if there is one."""
    read, following = parked_page(adapter, after, PAGE)
    return sorted(filter(selection.covers, read), key=lambda each: each.failed_at, reverse=True), following


def get(adapter: Adapter, id: str, *, thorough: bool = True) -> tuple[Parked, Envelope | None] | None:
    """A job's latest record and its envelope, decrypted where the keys allow. An unreadable message has no envelope."""
    found: list[Parked] = []
    _sweep(adapter, Selection([id]), _noting(found.append), thorough=thorough)
    return _opened(max(found, key=lambda each: each.failed_at)) if found else None


def look_up(adapter: Adapter, id: str, after: str) -> tuple[Parked, Envelope | None] | None:
    """`get`, without reading every record: it looks on that page, and then asks a broker that can find one."""
    if on_the_page := page(adapter, Selection([id]), after)[0]:
        return _opened(on_the_page[0])
    return get(adapter, id, thorough=False) if adapter.has("find_parked") else None


def _opened(parked: Parked) -> tuple[Parked, Envelope | None]:
    envelope, keys = None, settings().keys
    with suppress(UnreadableMessage, MissingKey):
        envelope = Envelope.loads(parked.payload)
        envelope = keys.open(envelope)
    return msgspec.structs.replace(parked, error=keys.error_of(parked)), envelope


def retry(adapter: Adapter, selection: Selection, removal: Removal) -> None:
    """Send the selected jobs again, with their counts reset."""

    def send(parked: Parked) -> bool:
        try:
            envelope = parked.revived()
        except UnreadableMessage:
            removal.unreadable.append(parked.id)
            return False
        for middleware in installed():
            middleware.before_retry(envelope)
        send_again(adapter, envelope)
        return True

    _remove(adapter, selection, send, removal)


def discard(adapter: Adapter, selection: Selection, removal: Removal) -> None:
    _remove(adapter, selection, partial(_discard, adapter, False), removal)


def cancel(adapter: Adapter, ids: Collection[str], pattern: str | None) -> None:
    """Discard those of the cancelled jobs that are parked. Most often none is, and then it waits for no lock."""
    found: set[str] = set()
    selection = Selection(set(ids), pattern)
    if adapter.has("sweep_parked"):
        _sweep(adapter, selection, _noting(lambda parked: found.add(parked.id)), thorough=False)
    if found:
        _remove(adapter, Selection(found), partial(_discard, adapter, True), Removal())
    for parked in list(filter(selection.covers, in_memory := getattr(adapter, "parked", []))):  # thread://, job_queue
        _discard(adapter, True, parked)
        in_memory.remove(parked)


def _noting(note: Callable[[Parked], object]) -> Visit:
    def visit(parked: Parked) -> bool:
        note(parked)
        return False

    return visit


def _discard(adapter: Adapter, cancelled: bool, parked: Parked) -> bool:
    for middleware in installed():
        middleware.before_discard(parked, adapter, cancelled=cancelled)
    return True


def _remove(adapter: Adapter, selection: Selection, act: Visit, removal: Removal) -> None:
    def visit(parked: Parked) -> bool:
        check_lock()
        if removed := act(parked):
            removal.done.append(parked.id)
        return removed

    with exclusively(adapter) as check_lock:
        removal.missing = _sweep(adapter, selection, visit)


def _sweep(adapter: Adapter, selection: Selection, visit: Visit, *, thorough: bool = True) -> set[str]:
    """Visit the selected records, and return the ids that were not found."""
    ids = selection.ids
    wanted, missing = set(ids), set(ids)

    def select(parked: Parked) -> bool:
        if (ids and parked.id not in wanted) or not selection.covers(parked):
            return False
        missing.discard(parked.id)
        return visit(parked)

    if hasattr(adapter, "find_parked") and len(ids) <= _LOOKED_UP:
        for id in wanted:
            adapter.find_parked(id, select)
        wanted &= missing if thorough else set()  # a damaged record is found only by reading it
    if wanted or not ids:
        require(adapter, FailedSet).sweep_parked(select)
    return missing
