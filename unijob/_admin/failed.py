"""The failed set: reading it, and retrying or discarding its jobs."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import msgspec

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import FailedSet, FindingParked, PagingParked, Visit, implements, require
from unijob._admin.lock import exclusively
from unijob._admin.search import Search
from unijob._config.settings import settings
from unijob._enqueue.routing import send_again
from unijob._features.cancel.requests import Requests, names_of
from unijob._features.flows.advancing import show_parked
from unijob._features.flows.plan import Plan
from unijob._features.results import records
from unijob._middleware import installed
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import BrokerError, MissingKey, StoreError, UnijobError, UnreadableMessage

PAGE = 200
"""So many records are asked for at once."""
UNREADABLE = "?"
"""This stands for the name of a message that holds no job."""

_LOOKED_UP = 50  # for more ids than that, reading every record once is faster on Redis


class FailedJob(NamedTuple):
    """What a list shows of a parked job."""

    id: str
    job: str | None
    queue: str
    failed_at: datetime
    error: str

    @staticmethod
    def of(parked: Parked) -> "FailedJob":
        error = str(settings().keys.error_of(parked))
        return FailedJob(parked.id, parked.job, parked.queue, parked.failed_at, error)


@dataclass
class Removal:
    """What `retry` or `discard` has done so far, also when it is cut short."""

    done: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    """The ids of those that cannot be retried, each with the reason."""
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
    """It leaves out the jobs that have failed since."""
    search: Search = field(default_factory=Search)

    def covers(self, parked: Parked) -> bool:
        if self.ids and parked.id not in self.ids:
            return False
        if self.until and parked.failed_at > self.until:
            return False
        return self.covers_kind(parked.job, parked.queue, parked.error.type)

    def covers_kind(self, job: str | None, queue: str, error: str) -> bool:
        if self.queue not in (None, queue) or self.error not in (None, error):
            return False
        if self.pattern:
            names = names_of(job) if job else [UNREADABLE]
            if not any(fnmatchcase(name, self.pattern) for name in names):
                return False
        return self.search.finds(job or UNREADABLE, queue, error)


def read(adapter: Adapter, note: Callable[[Parked], object], *, cancelled_too: bool = False) -> None:
    """Call `note` with every record, in any order. Those of cancelled jobs are discarded afterwards."""
    with _dropping_the_cancelled(adapter) as stands:

        def visit(parked: Parked) -> bool:
            if stands(parked) or cancelled_too:
                note(parked)
            return False

        if not implements(adapter, PagingParked):
            require(adapter, FailedSet).sweep_parked(visit)
            return
        after = ""
        while True:  # a sweep would ask for each record by itself
            records, after = require(adapter, PagingParked).parked_page(after, PAGE)
            for parked in records:
                visit(parked)
            if not after:
                return


def every(adapter: Adapter, selection: Selection) -> list[FailedJob]:
    """Return all selected jobs, oldest first."""
    found: list[FailedJob] = []

    def note(parked: Parked) -> None:
        if selection.covers(parked):
            found.append(FailedJob.of(parked))

    read(adapter, note)
    return sorted(found, key=lambda each: each.failed_at)


def get(adapter: Adapter, id: str, *, thorough: bool = True) -> Parked | None:
    """Return a job's latest record. Unless it is `thorough`, this only asks a broker that can find one by its id."""
    if not thorough and not implements(adapter, FindingParked):
        return None
    found: list[Parked] = []
    with _dropping_the_cancelled(adapter) as stands:
        _sweep(adapter, Selection([id]), _noting(found.append, stands), thorough=thorough)
    return max(found, key=lambda each: each.failed_at, default=None)


def opened(parked: Parked) -> tuple[Parked, Envelope | None]:
    """Return the record and, if that is readable, its envelope. The keys decrypt what they can."""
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
        if envelope.no_retry:
            removal.refused[parked.id] = envelope.no_retry
            return False
        for middleware in installed():
            middleware.before_retry(envelope)
        try:
            send_again(adapter, envelope)
        except BrokerError:
            _show_as_still_parked(envelope)
            raise
        return True

    with _dropping_the_cancelled(adapter) as stands:
        _remove(adapter, selection, lambda parked: stands(parked) and send(parked), removal)


def _show_as_still_parked(envelope: Envelope) -> None:
    """Its result and its flow were told of the retry before the send, since a worker may be quick."""
    with suppress(UnijobError):
        store = settings().opened_store
        if not store:
            return
        records.amend(store, envelope.id, ["waiting"], state="failed")
        if envelope.flow:
            plan, at = Plan.of(envelope)
            if plan.exists():
                plan.note_parked(at, envelope.id)
                show_parked(plan)


def discard(adapter: Adapter, selection: Selection, removal: Removal) -> None:
    """Delete the selected jobs for good."""
    _remove(adapter, selection, partial(_discard, adapter, cancelled=False), removal)


def cancel(adapter: Adapter, ids: Collection[str], pattern: str | None) -> None:
    """Discard those of the cancelled jobs that are parked. Most often none is, and then it waits for no lock.

    Where a job can be found by its id only by reading every record, it is dropped when the failed set is next read.
    """
    selection = Selection(set(ids), pattern)
    found: set[str] = set()
    if implements(adapter, FindingParked if ids else FailedSet):
        _sweep(adapter, selection, _noting(lambda parked: found.add(parked.id)), thorough=False)
    _drop_cancelled(adapter, found)
    in_memory = getattr(adapter, "parked", [])  # thread:// and job_queue
    for parked in list(filter(selection.covers, in_memory)):
        _discard(adapter, parked, cancelled=True)
        in_memory.remove(parked)


@contextmanager
def _dropping_the_cancelled(adapter: Adapter) -> Iterator[Callable[[Parked], bool]]:
    """Give a test for whether a record stands. The cancelled ones that it has met are discarded afterwards."""
    requests = Requests.current()
    if requests and requests.store.exists():
        requests.fresh()
    cancelled: set[str] = set()

    def stands(parked: Parked) -> bool:
        with suppress(UnreadableMessage, StoreError):
            if requests and requests.cover(Envelope.loads(parked.payload)):
                cancelled.add(parked.id)
                return False
        return True

    yield stands
    with suppress(UnijobError):  # such as another command's lock; the next reading tries again
        _drop_cancelled(adapter, cancelled)


def _drop_cancelled(adapter: Adapter, ids: Collection[str]) -> None:
    if ids:
        _remove(adapter, Selection(ids), partial(_discard, adapter, cancelled=True), Removal(), thorough=False)


def _noting(note: Callable[[Parked], object], only: Callable[[Parked], bool] | None = None) -> Visit:
    """Return a visit that removes nothing."""

    def visit(parked: Parked) -> bool:
        if only is None or only(parked):
            note(parked)
        return False

    return visit


def _discard(adapter: Adapter, parked: Parked, *, cancelled: bool) -> bool:
    """Tell the features that a record is deleted, and return True, by which a visit removes it."""
    for middleware in installed():
        middleware.before_discard(parked, adapter, cancelled=cancelled)
    return True


def _remove(adapter: Adapter, selection: Selection, act: Visit, removal: Removal, *, thorough: bool = True) -> None:
    def visit(parked: Parked) -> bool:
        check_lock()
        removed = act(parked)
        if removed:
            removal.done.append(parked.id)
        return removed

    with exclusively(adapter) as check_lock:
        removal.missing = _sweep(adapter, selection, visit, thorough=thorough)


def _sweep(adapter: Adapter, selection: Selection, visit: Visit, *, thorough: bool = True) -> set[str]:
    """Visit the selected records, and return the ids that were not found."""
    ids = selection.ids
    wanted, missing = set(ids), set(ids)

    def select(parked: Parked) -> bool:
        if (ids and parked.id not in wanted) or not selection.covers(parked):
            return False
        missing.discard(parked.id)
        return visit(parked)

    if ids and implements(adapter, FindingParked) and (len(ids) <= _LOOKED_UP or not thorough):
        for id in wanted:
            require(adapter, FindingParked).find_parked(id, select)
        if not thorough or not missing:
            return missing
        wanted &= missing  # a damaged record is found only by reading it
    require(adapter, FailedSet).sweep_parked(select)
    return missing
