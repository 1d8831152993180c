"""The failed set: reading it, and retrying or discarding its jobs."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import msgspec

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import FailedSet, Visit, require
from unijob._admin.lock import exclusively
from unijob._config.settings import settings
from unijob._enqueue.routing import send_again
from unijob._middleware import installed
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import MissingKey, UnreadableMessage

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


class _PageIsFull(Exception):
    pass


def page(adapter: Adapter, pattern: str | None = None, *, skip: int = 0, most: int | None = None) -> list[Summary]:
    """Parked jobs, oldest first. It reads no further than the end of the page."""
    found: list[Summary] = []

    def note(parked: Parked) -> bool:
        nonlocal skip
        if (skip := skip - 1) < 0:
            found.append(Summary.of(parked))
        if len(found) == most:
            raise _PageIsFull
        return False

    with suppress(_PageIsFull):
        _sweep(adapter, (), pattern, note)
    return sorted(found, key=lambda each: each.failed_at)


def get(adapter: Adapter, id: str) -> tuple[Parked, Envelope | None] | None:
    """A job's latest record and its envelope, decrypted where the keys allow. An unreadable message has no envelope."""
    found: list[Parked] = []

    def note(parked: Parked) -> bool:
        found.append(parked)
        return False

    _sweep(adapter, [id], None, note)
    if not found:
        return None
    parked, envelope, keys = max(found, key=lambda each: each.failed_at), None, settings().keys
    with suppress(UnreadableMessage, MissingKey):
        envelope = Envelope.loads(parked.payload)
        envelope = keys.open(envelope)
    return msgspec.structs.replace(parked, error=keys.error_of(parked)), envelope


def retry(adapter: Adapter, ids: Collection[str], pattern: str | None, removal: Removal) -> None:
    """Send the selected jobs again, with their counts reset. With no ids and no pattern, that is all of them."""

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

    _remove(adapter, ids, pattern, send, removal)


def discard(adapter: Adapter, ids: Collection[str], pattern: str | None, removal: Removal) -> None:
    _remove(adapter, ids, pattern, partial(_discard, adapter, False), removal)


def cancel(adapter: Adapter, ids: Collection[str], pattern: str | None) -> None:
    """Discard those of the cancelled jobs that are parked. Most often none is, and then it waits for no lock."""
    found: list[str] = []

    def note(parked: Parked) -> bool:
        found.append(parked.id)
        return False

    if adapter.has("sweep_parked"):
        _sweep(adapter, ids, pattern, note, thorough=False)
    if found:
        _remove(adapter, found, None, partial(_discard, adapter, True), Removal())
    for parked in list(in_memory := getattr(adapter, "parked", [])):  # of thread:// and a test's queue
        if parked.id in ids or (pattern and fnmatchcase(parked.job or "", pattern)):
            _discard(adapter, True, parked)
            in_memory.remove(parked)


def _discard(adapter: Adapter, cancelled: bool, parked: Parked) -> bool:
    for middleware in installed():
        middleware.before_discard(parked, adapter, cancelled=cancelled)
    return True


def _remove(
    adapter: Adapter, ids: Collection[str], pattern: str | None, act: Callable[[Parked], bool], removal: Removal
) -> None:
    def visit(parked: Parked) -> bool:
        check_lock()
        if removed := act(parked):
            removal.done.append(parked.id)
        return removed

    with exclusively(adapter) as check_lock:
        removal.missing = _sweep(adapter, ids, pattern, visit)


def _sweep(
    adapter: Adapter, ids: Collection[str], pattern: str | None, visit: Visit, *, thorough: bool = True
) -> set[str]:
    """Visit the selected records, and return the ids that were not found."""
    wanted, missing = set(ids), set(ids)

    def select(parked: Parked) -> bool:
        if (ids and parked.id not in wanted) or (pattern and not fnmatchcase(parked.job or "", pattern)):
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
