"""The requests to cancel, in the store, and each process's view of them.

They stand in one map by time, which workers follow, and in an index by id. A version record changes with each new
request, so a worker usually reads only that.
"""

import math
import os
import time
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

import msgspec

from unijob._config import registry
from unijob._features.base import digest
from unijob._features.cancel.bloom import BloomFilter
from unijob._features.view import View
from unijob._serialization.envelope import Envelope
from unijob.store.base import HELD, Store

_KEPT = 365 * 86_400.0
_KEPT_ONCE_MET = 86_400.0  # a copy of the job may still come, if its worker is killed just then
_READ_ALL_EVERY = 3600.0
_LATE = 30.0  # how long after its time a request may reach the map
_PAGE = 1000
_MOST_ANSWERS = 1000
_GLOBS = "*"  # all globs are indexed under this, which is no id


class CancelRequest(msgspec.Struct):
    target: str
    """The id of a job or a flow, or a glob of jobs' names."""
    is_glob: bool
    at: float
    until: float
    indexed: bool = False
    """Releases up to 0.3.0 keep no index. Whoever reads one of their requests adds it."""


def is_cancelled(store: Store, id: str, *, job: str, enqueued_at: float | None, flow: str | None = None) -> bool:
    """Ask the store whether a job, or its flow, is cancelled. Raises `StoreError`.

    `enqueued_at` and `flow` are its envelope's. Without the time, no glob covers it.
    """
    stored = _Stored(store)
    if any(stored.has(target) for target in _targets(id, flow)):
        return True
    if enqueued_at is None:
        return False
    globs = [request for _, request in stored.find(_GLOBS)]
    return _any_covers(globs, job, enqueued_at + store.skew)


class Requests(View):
    """Its memory is bounded: it holds a filter of all ids, and asks the store about one that the filter claims."""

    subject = "cancels"

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._stored = _Stored(store)
        self._ids = BloomFilter()
        self._answers: dict[str, bool] = {}
        """The latest requests, and what the store has said of other ids, oldest first."""
        self._globs: dict[str, CancelRequest] = {}
        self._version: bytes | None = None
        self._read_at = self._read_all_at = -math.inf

    def add(self, targets: list[str], *, is_glob: bool = False) -> None:
        self.store.read(self._stored.version)  # which compares the clocks
        now = self.store.now()
        self._stored.add(CancelRequest(target, is_glob, now, now + _KEPT) for target in targets)
        self.store.change(self._stored.version, lambda old: (os.urandom(8).hex().encode(), None, None))

    def cover(self, envelope: Envelope) -> bool:
        """Whether the job is cancelled, by the last reading. Raises `StoreError` if only the store can tell."""
        if self._ids.is_empty and not self._globs:  # as it mostly is
            return False
        for target in _targets(envelope.id, envelope.flow):
            if self.has(target):
                return True
        if not self._globs:
            return False
        return _any_covers(list(self._globs.values()), envelope.job, envelope.enqueued_at.timestamp() + self.store.skew)

    def met(self, id: str) -> None:
        """The job has ended, so its request need not be kept for long."""
        until = self.store.now() + _KEPT_ONCE_MET
        for entry, request in list(self._stored.find(id)):
            if request.until > until:
                self._stored.add([msgspec.structs.replace(request, until=until)])
                self._stored.remove(entry, request)

    def has(self, id: str) -> bool:
        if id not in self._ids:
            return False
        answer = self._answers.get(id)
        if answer is None:
            # A request that was read in the meantime is newer than this answer.
            answer = self._answers.setdefault(id, self._stored.has(id))
            self._forget_old_answers()
        return answer

    def _forget_old_answers(self) -> None:
        if len(self._answers) > 2 * _MOST_ANSWERS:
            for id in list(self._answers)[:_MOST_ANSWERS]:
                self._answers.pop(id, None)

    def _read(self) -> None:
        version = self.store.peek(self._stored.version)
        in_full = time.monotonic() > self._read_all_at + _READ_ALL_EVERY
        if version == self._version and not in_full:
            return
        if version is not None:
            self.store.read(self._stored.version)  # which compares the clocks
        now = self.store.now()
        if in_full:  # so that what has been swept leaves the filter
            ids, globs, since = BloomFilter(), dict[str, CancelRequest](), 0.0
        else:
            ids, globs, since = self._ids, self._globs, self._read_at - _LATE
        for request in self._stored.since(since):
            if request.is_glob:
                globs[request.target] = request
            else:
                self._answers[request.target] = True
                self._forget_old_answers()
                ids.add(request.target)
        self._ids, self._globs, self._version, self._read_at = ids, globs, version, now
        if in_full:
            self._read_all_at = time.monotonic()


class _Stored:
    """The requests as the store holds them."""

    def __init__(self, store: Store) -> None:
        scope = digest(store.scoped(""))[:8]
        self._store = store
        self.version = f"cancels:{scope}"
        self._by_time = f"{HELD}cancels:{scope}"
        self._index = f"{HELD}cancelled:{scope}"

    def add(self, requests: Iterable[CancelRequest]) -> None:
        """The map by time comes first, since only what stands there is ever swept."""
        entries = {
            _stamp(request.at) + os.urandom(6).hex(): msgspec.structs.replace(request, indexed=True)
            for request in requests
        }
        self._store.add_entries(self._by_time, {entry: msgspec.json.encode(each) for entry, each in entries.items()})
        self._add_to_the_index(entries)

    def remove(self, entry: str, request: CancelRequest) -> None:
        self._store.remove_entry(self._index, _index_entry(entry, request))
        self._store.remove_entry(self._by_time, entry)

    def has(self, id: str) -> bool:
        return any(self.find(id))

    def find(self, target: str) -> Iterator[tuple[str, CancelRequest]]:
        """The requests that stand for an id, or for `_GLOBS`, each with its entry in the map by time."""
        self._store.vet()
        prefix = digest(target)
        for entry, data in self._store.entries(self._index, prefix, f"{prefix}~", page=10):
            request = msgspec.json.decode(data, type=CancelRequest)
            if request.until >= self._store.now():
                yield entry.removeprefix(prefix), request

    def since(self, start: float) -> Iterator[CancelRequest]:
        """The requests from that time on. On its way, this sweeps the old ones and indexes an earlier release's."""
        now = self._store.now()
        unindexed: dict[str, CancelRequest] = {}
        for entry, data in self._store.entries(self._by_time, _stamp(start), page=_PAGE):
            request = msgspec.json.decode(data, type=CancelRequest)
            if request.until < now:
                self.remove(entry, request)
                continue
            if not request.indexed:
                unindexed[entry] = request
            if len(unindexed) == _PAGE:
                self._add_to_the_index(unindexed)
                unindexed = {}
            yield request
        self._add_to_the_index(unindexed)

    def _add_to_the_index(self, requests: dict[str, CancelRequest]) -> None:
        if requests:
            entries = {_index_entry(entry, each): msgspec.json.encode(each) for entry, each in requests.items()}
            self._store.add_entries(self._index, entries)


def _targets(id: str, flow: str | None) -> tuple[str, ...]:
    """The ids by which a job can be cancelled."""
    if flow:
        return id, flow.partition(":")[0]
    return (id,)


def _any_covers(globs: Iterable[CancelRequest], job: str, enqueued_at: float) -> bool:
    """A glob covers the jobs that were enqueued before it, under any of their names."""
    patterns = [request.target for request in globs if enqueued_at <= request.at]
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in names_of(job))


def names_of(job: str) -> list[str]:
    """The name in a message, and the job's other names where it is loaded."""
    declared = registry.find(job)
    if not declared:
        return [job]
    return [declared.name, *declared.options.aliases]


def _index_entry(entry: str, request: CancelRequest) -> str:
    return digest(_GLOBS if request.is_glob else request.target) + entry


def _stamp(at: float) -> str:
    return f"{int(at * 1e6):017d}"
