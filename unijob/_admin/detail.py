"""All that can be found of one job."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import FailedSet, implements
from unijob._admin import failed, jobs
from unijob._config.settings import settings
from unijob._execute.step_log import SavedStep
from unijob._features.cancel.requests import is_cancelled
from unijob._features.flows.plan import FLOW, Gone, Plan
from unijob._features.results import records
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import MissingKey, UnijobError

_SEARCHED = 2000
_MEMBERS = 100


class Member(NamedTuple):
    kind: str
    depth: int
    job: str | None
    id: str | None
    state: str


@dataclass
class Detail:
    id: str
    state: str = "unknown"
    job: str | None = None
    backend: str | None = None
    envelope: Envelope | None = None
    parked: Parked | None = None
    listed: jobs.Listed | None = None
    record: records.StoredResult | None = None
    cancelled: bool = False
    """Whether a request to cancel it stands."""
    flow: str | None = None
    members: list[Member] = field(default_factory=list)
    more_members: int = 0
    trouble: list[str] = field(default_factory=list)

    @property
    def steps(self) -> list[SavedStep]:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode((self.envelope and self.envelope.progress) or b"[]", type=list[SavedStep])
        return []


def detail(adapters: Mapping[str, Adapter], id: str, failed_page: str = "") -> Detail:
    """A waiting job is found only near the front of its state. `failed_page` is where a parked one was seen."""
    found = Detail(id)

    @contextmanager
    def trying() -> Iterator[None]:
        try:
            yield
        except UnijobError as error:
            found.trouble.append(str(error))

    for name, adapter in adapters.items():
        with trying():
            if not found.parked and implements(adapter, FailedSet):
                _add_from_the_failed_set(found, name, adapter, failed_page)
    if not found.parked:
        _add_from_the_queues(found, adapters)
    with trying():
        _add_from_the_store(found)
    return found


def _add_from_the_failed_set(found: Detail, backend: str, adapter: Adapter, page: str) -> None:
    looked_up = failed.look_up(adapter, found.id, page)
    if looked_up:
        found.parked, found.envelope = looked_up
        found.state, found.job, found.backend = "failed", found.parked.job, backend


def _add_from_the_queues(found: Detail, adapters: Mapping[str, Adapter]) -> None:
    for state in ("running", "ready", "delayed", "blocked"):
        for listed in jobs.page(adapters, state, most=_SEARCHED, searched=_SEARCHED).jobs:
            if listed.id != found.id:
                continue
            found.listed, found.state, found.job, found.backend = listed, state, listed.job, listed.backend
            found.envelope = listed.envelope
            if listed.envelope:
                with suppress(MissingKey):
                    found.envelope = settings().keys.open(listed.envelope)
            return


def _add_from_the_store(found: Detail) -> None:
    store = settings().opened_store
    if not store or not store.exists():
        return
    found.record, place = records.read(store, found.id), found.listed or found.envelope
    if found.record and found.state == "unknown":
        found.state = "cancelled" if found.record.cancelled else found.record.state
        found.job = found.record.job
    sent = found.envelope or found.record
    found.cancelled = is_cancelled(
        store,
        found.id,
        job=found.job or "",
        enqueued_at=sent.enqueued_at.timestamp() if sent else None,
        flow=place.flow if place else None,
    )
    if found.job == FLOW:
        found.flow = found.id
    elif place and place.flow:
        found.flow = place.flow.partition(":")[0]
    with suppress(Gone):  # it has ended
        if found.flow:
            found.members, found.more_members = _members(Plan(store, found.flow))


def _members(plan: Plan) -> tuple[list[Member], int]:
    """Return a flow's first members, and how many more it has."""
    size = plan.node(0).end
    shown = min(size, _MEMBERS)
    sent, parked = plan.sent(0, shown), plan.parked(0, shown)
    members: list[Member] = []
    for at, node in sorted(plan.nodes(0, shown).items()):
        job = Envelope.loads(node.envelope) if node.envelope else None
        ending = plan.ending(at)
        state: str
        if ending:
            state = ending.state
        elif at in parked:
            state = "failed"
        elif at in sent:
            state = "sent"
        else:
            state = "waiting"
        depth = 0 if node.parent is None else members[node.parent].depth + 1
        if job:
            members.append(Member(node.kind, depth, job.job, job.id, state))
        else:
            members.append(Member(node.kind, depth, None, None, state if ending else ""))
    return members, size - shown
