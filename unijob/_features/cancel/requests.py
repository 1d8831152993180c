"""The requests to cancel, in the store, and each process's view of them.

They stand in one list, by time. A record changes with each new one, so a worker usually reads only that.
"""

import math
import os
import time
from fnmatch import fnmatchcase

import msgspec

from unijob._features.base import digest
from unijob._features.view import View
from unijob._serialization.envelope import Envelope, made_at
from unijob.store.base import HELD, Store

_KEPT = 365 * 86_400.0
_KEPT_ONCE_MET = 86_400.0  # a copy of the job may still come, if its worker is killed just then
_READ_ALL_EVERY = 3600.0
_LATE = 30.0  # how long after its time a request may reach the list


class Request(msgspec.Struct):
    target: str
    """The id of a job or a flow, or a glob of jobs' names."""
    is_glob: bool
    at: float
    until: float


class Requests(View):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._name = f"cancels:{digest(store.scoped(''))[:8]}"
        self._by_id: dict[str, tuple[str, Request]] = {}
        self._globs: dict[str, Request] = {}
        self._version: bytes | None = None
        self._read_at = self._read_all_at = -math.inf

    def add(self, targets: list[str], *, is_glob: bool = False) -> None:
        self.store.vet()
        now = self.store.now()
        self.store.add_entries(
            HELD + self._name, dict(_entry(Request(target, is_glob, now, now + _KEPT)) for target in targets)
        )
        self.store.change(self._name, lambda old: (os.urandom(8).hex().encode(), _KEPT, None))
        self.expire()

    def cover(self, envelope: Envelope) -> bool:
        """By the last look."""
        if not (self._by_id or self._globs):
            return False
        if envelope.flow and envelope.flow.partition(":")[0] in self._by_id:
            return True
        return self._cover(envelope.id, envelope.job, envelope.enqueued_at.timestamp())

    def cover_id(self, id: str, job: str) -> bool:
        return self._cover(id, job, made_at(id))

    def _cover(self, id: str, job: str, enqueued: float) -> bool:
        so_far = (each for each in list(self._globs.values()) if enqueued + self.store.skew <= each.at)
        return id in self._by_id or any(fnmatchcase(job, each.target) for each in so_far)

    def met(self, envelope: Envelope) -> None:
        entry, request = self._by_id.get(envelope.id, ("", None))
        if request and request.until > (until := self.store.now() + _KEPT_ONCE_MET):
            request.until = until
            self.store.add_entries(HELD + self._name, dict([_entry(request)]))
            self.store.remove_entry(HELD + self._name, entry)

    def _read(self) -> None:
        version = self.store.peek(self._name)
        in_full = time.monotonic() > self._read_all_at + _READ_ALL_EVERY
        if version is None or (version == self._version and not in_full):
            return
        self.store.read(self._name)  # which compares the clocks
        now = self.store.now()
        by_id, globs = ({}, {}) if in_full else (self._by_id, self._globs)
        for entry, data in self.store.entries(HELD + self._name, "" if in_full else _stamp(self._read_at - _LATE)):
            if (request := msgspec.json.decode(data, type=Request)).until < now:
                self.store.remove_entry(HELD + self._name, entry)
            elif request.is_glob:
                globs[request.target] = request
            else:
                by_id[request.target] = entry, request
        self._by_id, self._globs, self._version, self._read_at = by_id, globs, version, now
        if in_full:
            self._read_all_at = time.monotonic()


def _entry(request: Request) -> tuple[str, bytes]:
    return _stamp(request.at) + os.urandom(6).hex(), msgspec.json.encode(request)


def _stamp(at: float) -> str:
    return f"{int(at * 1e6):017d}"
