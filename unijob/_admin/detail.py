"""Finding all that is known of a job, by its id.

`glance` asks the places that can find an id at once. `search` reads the queues and the failed set, however long.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import FailedSet, implements
from unijob._admin import failed, jobs
from unijob._admin.members import Members, members_of, states_of
from unijob._config.settings import settings
from unijob._execute.step_log import SavedStep
from unijob._features.cancel.requests import is_cancelled
from unijob._features.flows import cancelling
from unijob._features.flows.plan import FLOW, Gone, Plan, place_of
from unijob._features.results import records
from unijob._serialization.envelope import Envelope, is_own_id
from unijob._serialization.parked import Failure, Parked
from unijob.errors import MissingKey, UnijobError
from unijob.store.base import Store


class ShownAttempt(NamedTuple):
    attempt: records.Attempt | None
    """It is None where only the error was kept."""
    error: Failure | None


@dataclass
class Detail:
    id: str
    state: str = "unknown"
    job: str | None = None
    backend: str | None = None
    envelope: Envelope | None = None
    parked: Parked | None = None
    listed: jobs.ListedJob | None = None
    record: records.StoredResult | None = None
    value: str | Failure | None = None
    """What it has returned, as that is encoded, or why it was not kept."""
    cancelled: bool = False
    """Whether a request to cancel it stands."""
    flow: str | None = None
    members: Members | None = None
    """It is None when the flow has ended."""
    unsearched: list[str] = field(default_factory=list)
    """For each place that could not be read, why."""

    @property
    def is_located(self) -> bool:
        """Whether its message has been seen."""
        return bool(self.parked or self.listed)

    @property
    def steps(self) -> list[SavedStep]:
        if not (self.envelope and self.envelope.progress):
            return []
        try:
            return msgspec.json.decode(self.envelope.progress, type=list[SavedStep])
        except msgspec.DecodeError:
            return []

    @property
    def attempts(self) -> list[ShownAttempt]:
        """The runs that are kept, oldest first. Both lists end with the latest, so they are paired from there."""
        if not self.record:
            return []
        errors, paired = list(self.record.errors), []
        for attempt in reversed(self.record.attempts):
            error = errors.pop() if attempt.has_error and errors else None
            paired.append(ShownAttempt(attempt, error))
        return [*(ShownAttempt(None, error) for error in errors), *reversed(paired)]


def look_up(found: Detail, adapters: Mapping[str, Adapter]) -> None:
    """Fill in everything. Another thread may show what is known meanwhile."""
    glance([found], adapters)
    if not found.is_located:
        search([found], adapters)
    with _trying([found]):
        store = _store()
        if store:
            _add_the_cancel(found, store)  # a glob's cancel shows only once the envelope is known
            _add_the_flow(found, store)


def glance(wanted: Sequence[Detail], adapters: Mapping[str, Adapter]) -> None:
    """Ask the store, the workers' heartbeats, and the failed sets that have an index."""
    for found in wanted:
        for backend, adapter in adapters.items():
            with _trying([found]):
                parked = failed.get(adapter, found.id, thorough=False)
                if parked:
                    _add_parked({found.id: found}, backend, parked)
    if settings().opened_store:
        _search_state([each for each in wanted if not each.is_located], adapters, "running")
    for found in wanted:
        with _trying([found]):
            store = _store()
            if store:
                _add_from_the_store(found, store)
                _add_the_cancel(found, store)


def search(wanted: Sequence[Detail], adapters: Mapping[str, Adapter]) -> None:
    """Read the queues and the failed sets, for the jobs whose state allows that they are there."""

    def still_in(*states: str) -> list[Detail]:
        return [each for each in wanted if each.state in states and not each.is_located and each.job != FLOW]

    for state in ("ready", "delayed", "blocked"):
        _search_state(still_in("unknown", "waiting", "sent"), adapters, state)
    for backend, adapter in adapters.items():
        by_id = {each.id: each for each in still_in("unknown", "failed", "ended")}
        if by_id and implements(adapter, FailedSet):
            with _trying(list(by_id.values())):
                failed.read(adapter, partial(_add_parked, by_id, backend), cancelled_too=True)


@contextmanager
def _trying(wanted: Sequence[Detail]) -> Iterator[None]:
    """One place that cannot be read hides no other."""
    try:
        yield
    except UnijobError as error:
        _note_unsearched(wanted, str(error))


def _note_unsearched(wanted: Sequence[Detail], reason: str) -> None:
    for found in wanted:
        if reason not in found.unsearched:
            found.unsearched.append(reason)


def _store() -> Store | None:
    store = settings().opened_store
    return store if store and store.exists() else None


def _add_parked(by_id: Mapping[str, Detail], backend: str, parked: Parked) -> None:
    found = by_id.get(parked.id)
    if not found or (found.parked and found.parked.failed_at >= parked.failed_at):
        return
    found.parked, found.envelope = failed.opened(parked)
    found.state, found.job, found.backend = "failed", parked.job, backend


def _search_state(wanted: Sequence[Detail], adapters: Mapping[str, Adapter], state: jobs.State) -> None:
    by_id = {each.id: each for each in wanted}
    if not by_id:
        return
    reasons: list[str] = []
    for listed in jobs.in_state(adapters, state, None, reasons):
        if not listed or listed.id not in by_id:
            continue
        found = by_id.pop(listed.id)
        found.listed, found.state, found.job, found.backend = listed, state, listed.job, listed.backend
        if listed.envelope:
            found.envelope = _decrypted(listed.envelope)
        if not by_id:
            return
    for reason in reasons:
        _note_unsearched(list(by_id.values()), reason)


def _decrypted(envelope: Envelope) -> Envelope:
    try:
        return settings().keys.open(envelope)
    except MissingKey:
        return envelope


def _add_from_the_store(found: Detail, store: Store) -> None:
    record = found.record = records.read(store, found.id)
    if record:
        found.value = record.value
        if found.state == "unknown":
            found.state = "cancelled" if record.cancelled else record.state
            found.job = record.job
    place = cancelling.find(store, found.id)
    if place:
        with suppress(Gone):  # the flow has just ended
            _add_from_the_plan(found, *place)
    elif found.job == FLOW:
        found.flow = found.id
    elif is_own_id(found.id):
        # An ended flow leaves only its result, and its members' ids still lead to that.
        flow_id, _ = place_of(found.id)
        of_the_flow = records.read(store, flow_id)
        if of_the_flow and of_the_flow.job == FLOW:
            found.flow = flow_id
            if found.state == "unknown" and of_the_flow.state in records.FINISHED:
                found.state = "ended"


def _add_from_the_plan(found: Detail, plan: Plan, at: int) -> None:
    found.flow = plan.id
    if at == 0:
        found.job = FLOW
        if found.state == "unknown":
            found.state = "waiting"
        return
    node, ending = plan.node(at), plan.ending(at)
    if not node.envelope:
        return
    found.envelope = found.envelope or _decrypted(Envelope.loads(node.envelope))
    found.job = found.envelope.job
    if ending and found.value is None:
        found.value = ending.value
    if found.state == "unknown":
        found.state = states_of(plan, at, at + 1)[at]


def _add_the_cancel(found: Detail, store: Store) -> None:
    message, sent = found.listed or found.envelope, found.envelope or found.record
    found.cancelled = is_cancelled(
        store,
        found.id,
        job=found.job or "",
        enqueued_at=sent.enqueued_at.timestamp() if sent else None,
        flow=message.flow if message and message.flow else found.flow,
    )


def _add_the_flow(found: Detail, store: Store) -> None:
    message = found.listed or found.envelope
    if message and message.flow:
        found.flow = message.flow.partition(":")[0]
    if found.flow:
        with suppress(Gone):  # it has ended
            found.members = members_of(Plan(store, found.flow))
