"""Listing the jobs that wait or run."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import Literal

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Browsing, implements, require
from unijob._adapter.waiting import Waiting
from unijob._admin.search import Search
from unijob._admin.status import every_queue
from unijob._admin.waitlists import envelope_of, pause_state, set_aside, waiting_in
from unijob._admin.workers import workers
from unijob._config.settings import settings
from unijob._features.cancel.requests import Requests
from unijob._middleware import handler_for
from unijob._serialization.envelope import Envelope
from unijob.errors import BrokerError, ConfigurationError, StoreError

State = Literal["ready", "delayed", "running", "blocked"]
STATES: tuple[State, ...] = ("ready", "delayed", "running", "blocked")


@dataclass(frozen=True, kw_only=True)
class ListedJob:
    """A job that waits or runs."""

    id: str
    job: str
    queue: str
    state: State
    backend: str | None
    """It is None for a blocked job, which is in the store."""
    attempt: int
    enqueued_at: datetime | None = None
    due_at: datetime | None = None
    started_at: datetime | None = None
    worker: str | None = None
    flow: str | None = None
    cancelled: bool = False
    """A cancelled job stays on its broker until it is due."""
    envelope: Envelope | None = None


@dataclass
class Page:
    jobs: list[ListedJob] = field(default_factory=list)
    next: int | None = None
    """The `skip` of the next page."""
    unknown: list[str] = field(default_factory=list)
    """For each place that could not be read, why."""
    others: int = 0
    """How many of the messages that were read are no jobs, but a host's own tasks or unijob's control messages."""


def page(
    adapters: Mapping[str, Adapter],
    state: State,
    *,
    pattern: str | None = None,
    queue: str | None = None,
    search: Search | None = None,
    skip: int = 0,
    most: int = 100,
    searched: int | None = None,
) -> Page:
    """Return the matching jobs after the first `skip`, in their order. With `searched`, read no more than so many."""
    found, matches = Page(), 0
    for read, each in enumerate(in_state(adapters, state, queue, found.unknown)):
        if read == searched:
            found.unknown.append(f"Only the first {searched:,} messages were searched. `unijob jobs` searches all.")
            break
        if not each:
            found.others += 1
            continue
        if queue not in (None, each.queue) or (pattern and not fnmatchcase(each.job, pattern)):
            continue
        if search and not search.finds(each.job, each.queue):
            continue
        if len(found.jobs) == most:
            found.next = skip + most
            break
        matches += 1
        if matches > skip:
            found.jobs.append(each)
    _mark_the_cancelled(found)
    return found


def _mark_the_cancelled(found: Page) -> None:
    requests = Requests.current()
    if not (found.jobs and requests and requests.store.exists()):
        return
    with suppress(StoreError):  # the list is of use without the marks
        requests.fresh()
        for place, each in enumerate(found.jobs):
            cancelled = requests.cover(each.envelope) if each.envelope else requests.has(each.id)
            found.jobs[place] = replace(each, cancelled=cancelled)


def in_state(
    adapters: Mapping[str, Adapter], state: State, queue: str | None, unknown: list[str]
) -> Iterator[ListedJob | None]:
    """Yield the jobs in a state, and add to `unknown` why a place cannot be read.

    None stands for a message that is no job: a host's own task, or one of unijob's to its workers.
    """
    if state == "running":
        sources = {"": _running(adapters)}
    elif state == "blocked":
        sources = {"": (_listed(each, state, None) for each in _blocked())}
    else:
        sources = {name: _on_backend(name, adapter, state, queue) for name, adapter in adapters.items()}
    for name, source in sources.items():
        try:
            yield from source
        except (BrokerError, StoreError, ConfigurationError) as error:
            unknown.append(f"{name}: {error}" if len(sources) > 1 else str(error))


def _on_backend(name: str, adapter: Adapter, state: State, only: str | None) -> Iterator[ListedJob | None]:
    if state == "ready":  # the jobs that a stock worker has set aside for a pause count as that
        for queue, waitlist in set_aside(adapter, pause_state()).items():
            if only in (None, queue):
                for each in waiting_in(settings().require_store("Pausing"), waitlist):
                    yield _listed(each, state, name)
    if not implements(adapter, Browsing):
        raise ConfigurationError(
            f"{adapter.name} cannot show waiting jobs without taking them. `unijob status` counts them."
        )
    for queue in [each for each in every_queue(adapter) if only in (None, each)]:
        waiting = require(adapter, Browsing).browse(queue, delayed=state == "delayed")
        yield from (_listed(each, state, name) for each in waiting)


def _blocked() -> Iterator[Waiting]:
    store = settings().opened_store
    if not store or not store.exists():
        return
    for waitlist in store.map_names():
        yield from waiting_in(store, waitlist)


def _running(adapters: Mapping[str, Adapter]) -> Iterator[ListedJob | None]:
    runs = [(run, worker) for worker in workers() if worker.backend in adapters for run in worker.runs]
    for run, worker in sorted(runs, key=lambda pair: pair[0].began):
        yield ListedJob(
            id=run.id,
            job=run.job,
            queue=run.queue,
            state="running",
            backend=worker.backend,
            attempt=run.attempt,
            started_at=datetime.fromtimestamp(run.began, UTC),
            worker=f"{worker.host}:{worker.pid}",
            flow=run.flow,
        )


def _listed(waiting: Waiting, state: State, backend: str | None) -> ListedJob | None:
    envelope = envelope_of(waiting)
    if not envelope or handler_for(envelope):
        return None
    return ListedJob(
        id=envelope.id,
        job=envelope.job,
        queue=envelope.queue,
        state=state,
        backend=backend,
        attempt=envelope.attempt,
        enqueued_at=envelope.enqueued_at,
        due_at=envelope.due_at,
        flow=envelope.flow,
        envelope=envelope,
    )
