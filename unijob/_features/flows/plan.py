"""A flow as the store holds it: one ordered map, which is deleted when the flow has ended.

Its chains, groups and jobs are numbered in the order in which they are written. Each write adds an entry unless it is
there, or removes one, so repeating it changes nothing.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from enum import StrEnum
from typing import Literal, TypeVar

import msgspec

from unijob._config.settings import settings
from unijob._serialization.envelope import Envelope, Instant, new_id
from unijob._serialization.parked import Failure
from unijob._serialization.previous import takes_previous, with_previous
from unijob.errors import FlowError
from unijob.store.base import HELD, Store

T = TypeVar("T")

FLOW = "unijob.flow"
KEPT_UNFINISHED = timedelta(days=365)

_UNSTARTED = f"{HELD}flows"
_POSITION_DIGITS = 6  # in hex, at the end of a member's id
_LAST_POSITION = 9_999_999


class _Kind(StrEnum):
    """The first letter of an entry, which says what it holds for its position."""

    HEAD = "h"
    """What holds for the whole flow."""
    NODE = "n"
    """A job, a chain or a group."""
    PENDING = "p"
    """A member of this group has not ended."""
    ENDING = "v"
    """How it has ended, with its value."""
    CLAIM = "c"
    """Who may start it."""
    SENT = "s"
    """The broker has confirmed this job."""
    RUNNING = "r"
    """A worker is running this job."""
    PARKED = "f"
    """This job is in the failed set."""


class Node(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A member of a flow. It refers to others by their positions."""

    kind: Literal["job", "chain", "group"]
    end: int = 0
    """The position after its last member."""
    parent: int | None = None
    in_group: bool = False
    next: int | None = None
    """In a chain, this is its successor."""
    previous: int | None = None
    """`unijob.PREVIOUS` stands for this member's value."""
    allow_failure: bool = False
    tolerated: bool = False
    """Whether it is inside a group that allows failure."""
    envelope: str = ""
    """It is empty for a chain, a group, and a job that a hook has skipped."""
    backend: str = ""
    """Where the job's route led when the flow was enqueued. It is empty for the default backend."""
    wait: timedelta | None = None
    expires: timedelta | None = None
    """The delay and the expiry of a later member count from its turn."""


class Head(msgspec.Struct):
    """What holds for the whole flow."""

    enqueued_at: Instant
    keep_result: timedelta
    jobs: list[str]
    """The names of its jobs, whose annotations say which classes its value may hold."""
    on_failure: int | None
    """The position of that job, which comes after all members."""
    unstarted: str = ""
    """Its entry among the flows that have not started, by which one whose sender died is swept."""


class Draft(msgspec.Struct):
    """A flow on its way to the store."""

    head: Head
    nodes: list[Node]


class Ending(msgspec.Struct, omit_defaults=True):
    """How a member has ended."""

    state: Literal["succeeded", "failed", "discarded", "cancelled"]
    value: str | Failure | None = None
    """The value as it is encoded, or why it could not be."""
    error: Failure | None = None
    by: str = ""
    """The id of the control message that has ended a job in its absence. Only that message goes on from there."""


class Gone(Exception):
    """The flow is not in the store, as when another worker has just ended it."""


class Plan:
    def __init__(self, store: Store, id: str) -> None:
        self.store, self.id, self._map = store, id, f"{HELD}flow:{id}"
        self.unnoted: list[int] = []
        """The jobs that were sent, while the store was too ill to note that."""

    @staticmethod
    def of(envelope: Envelope) -> tuple["Plan", int]:
        """Return the plan of a message's flow, and the message's position in it."""
        id, _, at = (envelope.flow or ":0").partition(":")
        return Plan(settings().require_store("A flow"), id), int(at)

    def create(self, draft: Draft) -> None:
        """Store the flow. Its head is written last, and says that the rest is whole."""
        keys, now = settings().keys, self.store.now()
        self._sweep_unstarted(now)
        head = msgspec.structs.replace(draft.head, unstarted=_stamp(now) + os.urandom(6).hex())
        self.store.add_entry(_UNSTARTED, head.unstarted, self.id.encode())
        entries = {_entry(_Kind.NODE, at): keys.pack(node) for at, node in enumerate(draft.nodes)}
        for at, node in enumerate(draft.nodes):
            if node.in_group:
                entries[_entry(_Kind.PENDING, node.parent or 0, at)] = b"-"
        self.store.add_entries(self._map, entries)
        self.store.add_entries(self._map, {_entry(_Kind.HEAD, 0): keys.pack(head)})

    def started(self) -> None:
        self.store.remove_entry(_UNSTARTED, self.head().unstarted)

    def exists(self) -> bool:
        self.store.vet()
        return self.store.entry(self._map, _entry(_Kind.HEAD, 0)) is not None

    def delete(self) -> None:
        self.store.remove_map(self._map)

    def abandon(self) -> None:
        """Delete a plan that has not started. Its entry goes last, so that a sweep finds what an outage leaves."""
        entry = self.head().unstarted
        self.delete()
        self.store.remove_entry(_UNSTARTED, entry)

    def head(self) -> Head:
        return self._get(_Kind.HEAD, 0, Head)

    def node(self, at: int) -> Node:
        return self._get(_Kind.NODE, at, Node)

    def nodes(self, start: int, end: int) -> dict[int, Node]:
        found = {at: settings().keys.unpack(data, Node) for at, data in self._range(_Kind.NODE, start, end)}
        if len(found) < end - start:
            raise Gone
        return found

    def ending(self, at: int) -> Ending | None:
        self.store.vet()
        data = self.store.entry(self._map, _entry(_Kind.ENDING, at))
        return settings().keys.unpack(data, Ending) if data else None

    def endings(self, positions: list[int]) -> list[Ending]:
        if not positions:
            return []
        found = dict(self._range(_Kind.ENDING, positions[0], positions[-1] + 1))
        if not found.keys() >= set(positions):
            raise Gone
        return [settings().keys.unpack(found[at], Ending) for at in positions]

    def ended(self, start: int, end: int) -> dict[int, str]:
        """Return the `by` of each ending in that range."""
        return {at: settings().keys.unpack(data, Ending).by for at, data in self._range(_Kind.ENDING, start, end)}

    def end_states(self, start: int, end: int) -> dict[int, str]:
        """Return the state of each ending in that range."""
        return {at: settings().keys.unpack(data, Ending).state for at, data in self._range(_Kind.ENDING, start, end)}

    def with_value(self, envelope: Envelope, at: int) -> Envelope:
        """Return a job's envelope with the value that `unijob.PREVIOUS` stands for. Raises `FlowError`."""
        previous = self.node(at).previous
        if previous is None or not takes_previous(envelope.arguments):
            return envelope
        [before] = self.endings([previous])
        if not isinstance(before.value, str):
            reason = before.value.message if before.value else ""
            raise FlowError(f"the value that it takes was not kept. {reason}")
        return envelope.replace(arguments=with_previous(envelope.arguments, before.value))

    def as_parked(self, envelope: Envelope, at: int) -> Envelope:
        """A member whose failure is allowed leaves its flow when it is parked, and takes its value along."""
        with suppress(FlowError):
            if self.node(at).tolerated:
                return self.with_value(envelope, at).replace(flow=None).versioned()
        return envelope

    def end(self, at: int, ending: Ending) -> Ending:
        """Record an ending unless there is one, and return the one that stands."""
        self.store.add_entries(self._map, {_entry(_Kind.ENDING, at): settings().keys.pack(ending)})
        return self._get(_Kind.ENDING, at, Ending)

    def leave(self, group: int, member: int) -> bool:
        """Note that a group's member has ended, and return whether all have."""
        self.store.remove_entry(self._map, _entry(_Kind.PENDING, group, member))
        return not any(self._range(_Kind.PENDING, group, group + 1, page=1))

    def claim(self, at: int, claimant: int) -> bool:
        """One member starts what follows. If its worker is killed, its message comes back and claims it again."""
        self.store.add_entries(self._map, {_entry(_Kind.CLAIM, at): b"%d" % claimant})
        return self.claimant(at) == claimant

    def claimant(self, at: int) -> int | None:
        found = self.store.entry(self._map, _entry(_Kind.CLAIM, at))
        return int(found) if found else None

    def sent(self, start: int, end: int) -> set[int]:
        return {at for at, _ in self._range(_Kind.SENT, start, end)}

    def note_sent(self, positions: Iterable[int]) -> None:
        self.unnoted += positions
        self.store.add_entries(self._map, {_entry(_Kind.SENT, at): b"-" for at in self.unnoted})
        self.unnoted = []

    def running(self, start: int, end: int) -> set[int]:
        return {at for at, _ in self._range(_Kind.RUNNING, start, end)}

    def note_running(self, at: int, *, running: bool) -> None:
        self.store.vet()
        if running:
            self.store.add_entries(self._map, {_entry(_Kind.RUNNING, at): b"-"})
        else:
            self.store.remove_entry(self._map, _entry(_Kind.RUNNING, at))

    def parked(self, start: int, end: int) -> set[int]:
        return {at for at, _ in self._range(_Kind.PARKED, start, end)}

    def note_parked(self, at: int, job_id: str | None) -> None:
        """Note that the job is parked or, without an id, that it no longer is."""
        if job_id:
            self.store.add_entries(self._map, {_entry(_Kind.PARKED, at): job_id.encode()})
        else:
            self.store.remove_entry(self._map, _entry(_Kind.PARKED, at))

    def parked_jobs(self) -> Iterator[str]:
        return (id.decode() for _, id in self._range(_Kind.PARKED, 0, _LAST_POSITION, page=20))

    def _sweep_unstarted(self, now: float) -> None:
        """Delete the old plans whose first message was never sent."""
        long_ago = _stamp(now - KEPT_UNFINISHED.total_seconds())
        for entry, id in self.store.entries(_UNSTARTED, until=long_ago, page=1):
            Plan(self.store, id.decode()).delete()
            self.store.remove_entry(_UNSTARTED, entry)

    def _get(self, kind: _Kind, at: int, cls: type[T]) -> T:
        data = self.store.entry(self._map, _entry(kind, at))
        if not data:
            raise Gone
        return settings().keys.unpack(data, cls)

    def _range(self, kind: _Kind, start: int, end: int, page: int = 200) -> Iterator[tuple[int, bytes]]:
        found = self.store.entries(self._map, f"{kind}{start:07d}", f"{kind}{end:07d}", min(page, end - start + 1))
        return ((int(entry[1:8]), data) for entry, data in found)


def new_flow_id() -> str:
    return member_id(new_id(), 0)


def member_id(flow_id: str, at: int) -> str:
    """A member's id is its flow's with its position at the end, so that the one leads to the other."""
    return f"{flow_id[:-_POSITION_DIGITS]}{at:0{_POSITION_DIGITS}x}"


def place_of(id: str) -> tuple[str, int]:
    """Return the flow's id and the position that this id stands for, if it is a member's."""
    return member_id(id, 0), int(id[-_POSITION_DIGITS:], 16)


def _entry(kind: _Kind, at: int, member: int = 0) -> str:
    """The 0 at the end is for `Store.entry`, which cannot tell entries apart by their last character."""
    return f"{kind}{at:07d}{member:07d}0"


def _stamp(at: float) -> str:
    return f"{int(at):012d}"
