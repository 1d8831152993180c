"""What each backend holds, and whether it can be switched off."""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice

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
from unijob._middleware import handler_for
from unijob._serialization.envelope import DEFAULT_QUEUE
from unijob.errors import BrokerError, ConfigurationError, StoreError

_BETWEEN_LOOKS = 0.3
_SEARCHED_FOR_CONTROL = 100  # control messages are few and due soon, so they stand near the front


@dataclass(frozen=True)
class QueueStatus(Counts):
    paused: bool | None = False
    """None while the store is down."""
    latency: float | None = None
    """The seconds since its oldest ready job fell due."""


@dataclass(frozen=True)
class Standing:
    """What one backend holds."""

    queues: dict[str, QueueStatus]
    drained: bool | None
    """None where the broker cannot tell."""
    note: str | None = None
    answered: bool = True
    outbox: int | None = 0
    """The rows that wait to be sent to it; None where the database cannot tell."""


def status(adapters: Mapping[str, Adapter], *, prefix_known: bool = True, raising: bool = True) -> dict[str, Standing]:
    """Return the standing of each backend.

    One that cannot be counted hides no other, and gets a note. With `raising`, a single backend raises its error.
    """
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
                found[name] = standing(adapter, prefix_known=prefix_known)
        except BrokerError as error:
            found[name] = Standing({}, None, str(error), answered=False)
    return found


def blocked() -> int | None:
    """Count the jobs that wait for a limit or a rate. It is None while the store is down."""
    if not any(job.options.limit or job.options.rate for job in registry.jobs()):
        return 0
    store = settings().opened_store
    try:
        return store.count_entries() if store else 0
    except StoreError:
        return None


def idle_pauses(found: Mapping[str, Standing]) -> list[str]:
    """Return the paused names and globs that match none of those queues. They may be mistyped."""
    queues = [queue for each in found.values() for queue in each.queues]
    with suppress(StoreError):
        return [
            glob for glob, pauses in pause_state().rules if pauses and not any(fnmatchcase(q, glob) for q in queues)
        ]
    return []


def every_queue(adapter: Adapter) -> list[str]:
    return sorted({*registry.known_queues(), *protocols.queues(adapter)})


def is_attached(adapter: Adapter) -> bool:
    """Tell whether its queues are a host's, and so may hold that host's own tasks."""
    return adapter.worker_command([DEFAULT_QUEUE]) is not None


def is_only_the_hosts(adapter: Adapter, queue: str) -> bool:
    """Tell whether no job of the application can go to this queue, so that a pause would hold nothing."""
    return is_attached(adapter) and not registry.is_known(queue)


def counts_of(adapter: Adapter) -> dict[str, Counts]:
    return protocols.require(adapter, Inspecting).counts(every_queue(adapter))


def standing(adapter: Adapter, *, prefix_known: bool = True) -> Standing:
    """Count one backend. The prefix is not known unless the application is loaded, and then nothing is drained."""
    found = _look(adapter)
    if found.drained:
        time.sleep(_BETWEEN_LOOKS)  # a job on its way from one place to the next can miss one look
        found = _look(adapter)
    if found.drained and not prefix_known:
        note = under_prefixes(adapter) or found.note or "An attached application's jobs are counted only with -A."
        return Standing(found.queues, None, note)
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
    queues, control_messages = _count(adapter)
    if any(each.ready or each.delayed or each.running or each.failed for each in queues.values()):
        return Standing(queues, False)
    if control_messages:
        return Standing(queues, False, "A message of unijob's own waits for a worker, such as one for blocked jobs.")
    verdict = protocols.verdict(adapter, list(queues))
    if verdict.drained and any(each.paused is None for each in queues.values()):
        return Standing(queues, None, "The store does not answer, and paused jobs may wait there.")
    return Standing(queues, verdict.drained, verdict.note)


def queues_of(adapter: Adapter) -> dict[str, QueueStatus]:
    """Count each queue's jobs. Those that a stock worker has set aside for a pause count as ready."""
    queues, _ = _count(adapter)
    return queues


def _count(adapter: Adapter) -> tuple[dict[str, QueueStatus], int]:
    """Return the status of each queue, and how many delayed control messages that leaves out."""
    state = None
    aside: dict[str, tuple[int, list[Waiting]]] = {}
    with suppress(StoreError):  # first, since those jobs go on to the broker
        state = pause_state()
        for queue, waitlist in set_aside(adapter, state).items():
            store = settings().require_store("Pausing")
            aside[queue] = store.count_entries(waitlist), heads_of(store, waitlist, queue)
    found, left_out = {}, 0
    for queue, counts in require(adapter, Inspecting).counts(sorted({*every_queue(adapter), *aside})).items():
        held, heads = aside.get(queue, (0, []))
        ready = None if counts.ready is None else counts.ready + held
        delayed = counts.delayed
        if delayed:
            control_messages = min(_delayed_control_messages(adapter, queue), delayed)
            delayed -= control_messages
            left_out += control_messages
        paused = state.is_paused(queue) if state else None
        latency = _latency(adapter, queue, counts.ready, heads)
        found[queue] = QueueStatus(ready, delayed, counts.running, counts.failed, paused, latency)
    return found, left_out


def _delayed_control_messages(adapter: Adapter, queue: str) -> int:
    if not implements(adapter, Browsing):
        return 0
    try:
        first = islice(require(adapter, Browsing).browse(queue, delayed=True), _SEARCHED_FOR_CONTROL)
        return sum(1 for envelope in map(envelope_of, first) if envelope and handler_for(envelope))
    except ConfigurationError:  # this host's storage cannot be read
        return 0


def _latency(adapter: Adapter, queue: str, ready: int | None, heads: list[Waiting]) -> float | None:
    """Return None for a queue that cannot be read, as on RabbitMQ, and behind a host's own task, which has no time."""
    try:
        if ready != 0:
            heads = [*heads, *protocols.require(adapter, Browsing).heads(queue)]
    except ConfigurationError:
        return None
    oldest = [envelope_of(head) for head in heads if not head.delayed]
    if None in oldest:
        return None
    if ready and heads and not oldest:  # the ready ones stand behind a host's tasks that are due later
        return None
    waits = [(_clock.now() - each.due_at).total_seconds() for each in oldest if each]
    return round(max([0, *waits]), 3)
