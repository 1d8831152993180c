"""What each backend holds, and whether it can be switched off."""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from fnmatch import fnmatchcase

from unijob import _clock
from unijob._adapter import protocols
from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Browsing, Counts, Inspecting, ListingPrefixes, implements, require
from unijob._adapter.waiting import Waiting
from unijob._admin.waitlists import envelope_of, heads_of, pause_state, set_aside
from unijob._config import registry
from unijob._config.adapters import open_url
from unijob._config.settings import settings
from unijob._enqueue.outbox import outboxes
from unijob._job.options import DEFAULT_BACKEND
from unijob.errors import BrokerError, ConfigurationError, StoreError

_BETWEEN_LOOKS = 0.3


@dataclass(frozen=True)
class QueueStatus(Counts):
    paused: bool | None = False
    """None while the store is down."""
    latency: float | None = None
    """The seconds since its oldest ready job fell due."""


@dataclass(frozen=True)
class Standing:
    queues: dict[str, QueueStatus]
    drained: bool | None
    """None where the broker cannot tell."""
    note: str | None = None
    answered: bool = True
    outbox: int | None = 0
    """The rows that wait to be sent to it; None where the database cannot tell."""


def status(adapters: Mapping[str, Adapter], *, prefix_known: bool = True, raising: bool = True) -> dict[str, Standing]:
    """A backend that cannot be counted hides no other. If it is the only one, its error is raised, or else noted."""
    rows, trouble = Counter[str](), None
    try:
        rows = _outbox_rows()  # first, since their jobs go on to the broker
    except StoreError as error:
        trouble = str(error)
    found = _standings(adapters, prefix_known, raising)
    for name, each in found.items():
        if rows[name]:
            note = f"Jobs in the outbox, for a worker to send: {rows[name]:,}."
            found[name] = replace(each, drained=False, note=note, outbox=rows[name])
        elif trouble:
            drained = False if each.drained is False else None  # the outbox may hold jobs
            found[name] = replace(each, drained=drained, note=trouble, outbox=None)
    return found


def _outbox_rows() -> Counter[str]:
    """Count this application's rows by backend. Those of a backend that was removed count for the default one."""
    rows = Counter[str]()
    for outbox in outboxes():
        for label, count in outbox.counts().items():
            if label.may_be_ours():
                backend = label.backend if label.backend in settings().names else DEFAULT_BACKEND
                rows[backend] += count
    return rows


def untaken_rows() -> dict[str, int] | None:
    """Count by job the rows in the outbox that no worker takes; None while its database is down."""
    rows = Counter[str]()
    try:
        for outbox in outboxes():
            rows.update(outbox.untaken())
    except StoreError:
        return None
    return dict(sorted(rows.items()))


def _standings(adapters: Mapping[str, Adapter], prefix_known: bool, raising: bool) -> dict[str, Standing]:
    if len(adapters) == 1 and raising:
        return {name: standing(adapter, prefix_known=prefix_known) for name, adapter in adapters.items()}
    found = dict.fromkeys(adapters, Standing({}, None, "It cannot be counted from another process."))
    for name, adapter in adapters.items():
        try:
            if implements(adapter, Inspecting):
                found[name] = standing(adapter)
        except BrokerError as error:
            found[name] = Standing({}, None, str(error), answered=False)
    return found


def blocked() -> int | None:
    """How many jobs wait for a limit or a rate; None while the store is down."""
    if not any(job.options.limit or job.options.rate for job in registry.jobs()):
        return 0
    store = settings().opened_store
    try:
        return store.count_entries() if store else 0
    except StoreError:
        return None


def idle_pauses(found: Mapping[str, Standing]) -> list[str]:
    """The paused names and globs that match none of those queues. They may be mistyped."""
    queues = [queue for each in found.values() for queue in each.queues]
    with suppress(StoreError):
        return [
            glob for glob, pauses in pause_state().rules if pauses and not any(fnmatchcase(q, glob) for q in queues)
        ]
    return []


def every_queue(adapter: Adapter) -> list[str]:
    return sorted({*registry.known_queues(), *protocols.queues(adapter)})


def counts_of(adapter: Adapter) -> dict[str, Counts]:
    return protocols.require(adapter, Inspecting).counts(every_queue(adapter))


def standing(adapter: Adapter, *, prefix_known: bool = True) -> Standing:
    """The prefix is not known unless the application is loaded."""
    found = _look(adapter)
    if found.drained:
        time.sleep(_BETWEEN_LOOKS)  # a job on its way from one place to the next can miss one look
        found = _look(adapter)
    if found.drained and not prefix_known and (note := under_prefixes(adapter)):
        return Standing(found.queues, None, note)
    if found.drained and not prefix_known:
        return replace(found, note=found.note or "An attached application's jobs are counted only with -A.")
    return found


def under_prefixes(adapter: Adapter, url: object = None) -> str | None:
    """Give a sentence on the jobs that a command without the application's prefix does not see."""
    if not implements(adapter, ListingPrefixes):
        return "An application with a queue_prefix may have jobs here. Load yours with -A."
    url = url or settings().chosen
    if not isinstance(url, str):
        return None
    others = {prefix: open_url(url, prefix) for prefix in require(adapter, ListingPrefixes).prefixes()}
    used = ", ".join(sorted(prefix for prefix, other in others.items() if not _look(other).drained))
    return f"There are jobs under the queue_prefix {used}. Load that application with -A." if used else None


def _look(adapter: Adapter) -> Standing:
    queues = queues_of(adapter)
    if any(each.ready or each.delayed or each.running or each.failed for each in queues.values()):
        return Standing(queues, False)
    verdict = protocols.verdict(adapter, list(queues))
    if verdict.drained and any(each.paused is None for each in queues.values()):
        return Standing(queues, None, "The store does not answer, and paused jobs may wait there.")
    return Standing(queues, *astuple(verdict))


def queues_of(adapter: Adapter) -> dict[str, QueueStatus]:
    """The jobs that a stock worker has set aside for a pause count as ready."""
    state = None
    aside: dict[str, tuple[int, list[Waiting]]] = {}
    with suppress(StoreError):  # first, since those jobs go on to the broker
        state = pause_state()
        for queue, waitlist in set_aside(adapter, state).items():
            store = settings().require_store("Pausing")
            aside[queue] = store.count_entries(waitlist), heads_of(store, waitlist, queue)
    found = {}
    for queue, counts in protocols.require(adapter, Inspecting).counts(sorted({*every_queue(adapter), *aside})).items():
        held, heads = aside.get(queue, (0, []))
        ready = None if counts.ready is None else counts.ready + held
        paused = state.is_paused(queue) if state else None
        latency = _latency(adapter, queue, counts.ready, heads)
        found[queue] = QueueStatus(ready, counts.delayed, counts.running, counts.failed, paused, latency)
    return found


def _latency(adapter: Adapter, queue: str, ready: int | None, heads: list[Waiting]) -> float | None:
    """A host's own task does not tell when it fell due, and a queue on RabbitMQ cannot be read."""
    try:
        if ready != 0:
            heads = [*heads, *protocols.require(adapter, Browsing).heads(queue)]
    except ConfigurationError:
        return None
    oldest = [envelope_of(head) for head in heads if not head.delayed]
    if None in oldest or (ready and not oldest and heads):
        return None
    waits = [(_clock.now() - each.due_at).total_seconds() for each in oldest if each]
    return round(max([0, *waits]), 3)
