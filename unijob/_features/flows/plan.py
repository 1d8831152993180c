"""A flow as the store holds it: one list, which is deleted when the flow has ended.

Its chains, groups and jobs are numbered in the order in which they are written. Each write adds an entry unless it is
there, or removes one, so repeating it changes nothing.
"""

import os
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Literal, TypeVar

import msgspec

from unijob._config.settings import settings
from unijob._serialization.parked import Failure
from unijob.store.base import HELD, Store

T = TypeVar("T")

FLOW = "unijob.flow"
KEPT_UNFINISHED = timedelta(days=365)

# The first letter of an entry.
_HEAD, _NODE, _PENDING, _ENDING, _CLAIM, _SENT, _PARKED = "hnpvcsf"
_UNSTARTED = f"{HELD}flows"


class Node(msgspec.Struct, kw_only=True, omit_defaults=True):
    kind: Literal["job", "chain", "group"]
    end: int = 0
    """The position after its last member."""
    parent: int | None = None
    in_group: bool = False
    next: int | None = None
    """Its successor, in a chain."""
    previous: int | None = None
    """Whose value `unijob.PREVIOUS` stands for."""
    allow_failure: bool = False
    tolerated: bool = False
    """Whether it is inside a group that allows failure."""
    envelope: str = ""
    """Empty for a job that a hook has skipped."""
    wait: timedelta | None = None
    expires: timedelta | None = None
    """These two count from its turn."""


class Head(msgspec.Struct):
    enqueued_at: datetime
    keep_result: timedelta
    jobs: list[str]
    on_failure: int | None
    unstarted: str = ""


class Draft(msgspec.Struct):
    """A flow on its way to the store."""

    head: Head
    nodes: list[Node]


class Ending(msgspec.Struct, omit_defaults=True):
    state: Literal["succeeded", "failed", "discarded", "cancelled"]
    value: str | Failure | None = None
    """As it is encoded, or why it is not."""
    error: Failure | None = None


class Gone(Exception):
    """The flow is not in the store, as when another worker has just ended it."""


class Plan:
    def __init__(self, store: Store, id: str) -> None:
        self.store, self.id, self._list = store, id, f"{HELD}flow:{id}"

    def create(self, draft: Draft) -> None:
        """The head comes last, and says that the rest is whole."""
        keys, now = settings().keys, self.store.now()
        for entry, id in self.store.entries(_UNSTARTED, until=_stamp(now - KEPT_UNFINISHED.total_seconds()), page=1):
            Plan(self.store, id.decode()).delete()  # its first message was never sent
            self.store.remove_entry(_UNSTARTED, entry)
        head = msgspec.structs.replace(draft.head, unstarted=_stamp(now) + os.urandom(6).hex())
        self.store.add_entry(_UNSTARTED, head.unstarted, self.id.encode())
        entries = {_entry(_NODE, at): keys.pack(node) for at, node in enumerate(draft.nodes)}
        entries |= {_entry(_PENDING, it.parent or 0, at): b"-" for at, it in enumerate(draft.nodes) if it.in_group}
        self.store.add_entries(self._list, entries)
        self.store.add_entries(self._list, {_entry(_HEAD, 0): keys.pack(head)})

    def started(self) -> None:
        self.store.remove_entry(_UNSTARTED, self.head().unstarted)

    def exists(self) -> bool:
        self.store.vet()
        return self.store.entry(self._list, _entry(_HEAD, 0)) is not None

    def delete(self) -> None:
        self.store.remove_map(self._list)

    def head(self) -> Head:
        return self._get(_HEAD, 0, Head)

    def node(self, at: int) -> Node:
        return self._get(_NODE, at, Node)

    def nodes(self, start: int, end: int) -> dict[int, Node]:
        found = {at: settings().keys.unpack(data, Node) for at, data in self._range(_NODE, start, end)}
        if len(found) < end - start:
            raise Gone
        return found

    def ending(self, at: int) -> Ending | None:
        self.store.vet()
        data = self.store.entry(self._list, _entry(_ENDING, at))
        return settings().keys.unpack(data, Ending) if data else None

    def endings(self, positions: list[int]) -> list[Ending]:
        found = dict(self._range(_ENDING, positions[0], positions[-1] + 1)) if positions else {}
        if not found.keys() >= set(positions):
            raise Gone
        return [settings().keys.unpack(found[at], Ending) for at in positions]

    def end(self, at: int, ending: Ending) -> Ending:
        """Returns the first that was recorded."""
        self.store.add_entries(self._list, {_entry(_ENDING, at): settings().keys.pack(ending)})
        return self._get(_ENDING, at, Ending)

    def leave(self, group: int, member: int) -> bool:
        """Returns whether all of the group's members have ended."""
        self.store.remove_entry(self._list, _entry(_PENDING, group, member))
        return not any(self._range(_PENDING, group, group + 1, page=1))

    def claim(self, at: int, claimant: int) -> bool:
        """One member starts what follows. If its worker is killed, its message comes back and claims it again."""
        self.store.add_entries(self._list, {_entry(_CLAIM, at): b"%d" % claimant})
        return self.store.entry(self._list, _entry(_CLAIM, at)) == b"%d" % claimant

    def sent(self, start: int, end: int) -> set[int]:
        return {at for at, _ in self._range(_SENT, start, end)}

    def note_sent(self, positions: Iterable[int]) -> None:
        self.store.add_entries(self._list, {_entry(_SENT, at): b"-" for at in positions})

    def note_parked(self, at: int, job_id: str | None) -> None:
        """None says that it no longer is."""
        if job_id:
            self.store.add_entries(self._list, {_entry(_PARKED, at): job_id.encode()})
        else:
            self.store.remove_entry(self._list, _entry(_PARKED, at))

    def parked_jobs(self) -> Iterator[str]:
        return (id.decode() for _, id in self._range(_PARKED, 0, 9_999_999, page=20))

    def _get(self, kind: str, at: int, cls: type[T]) -> T:
        if not (data := self.store.entry(self._list, _entry(kind, at))):
            raise Gone
        return settings().keys.unpack(data, cls)

    def _range(self, kind: str, start: int, end: int, page: int = 200) -> Iterator[tuple[int, bytes]]:
        found = self.store.entries(self._list, f"{kind}{start:07d}", f"{kind}{end:07d}", min(page, end - start + 1))
        return ((int(entry[1:8]), data) for entry, data in found)


def _entry(kind: str, at: int, member: int = 0) -> str:
    return f"{kind}{at:07d}{member:07d}0"


def _stamp(at: float) -> str:
    return f"{int(at):012d}"
