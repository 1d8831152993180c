"""Moving waiting and parked jobs from one backend to another."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Counts, FailedSet, Inspecting, Migrating, implements, lacks, require
from unijob._adapter.waiting import Native, Waiting
from unijob._admin.lock import exclusively
from unijob._admin.status import every_queue
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.bulk import batches
from unijob._enqueue.refusal import check_capabilities
from unijob._execute.native import convert
from unijob._features.cancel.requests import Requests
from unijob._features.gates.agenda import SWEEP
from unijob._features.pause.aside import backend_of
from unijob._features.pause.pauses import Pauses
from unijob._features.results.records import RECORD
from unijob._features.sweeps import PACE, WAKE
from unijob._features.waitlist import Waitlist
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure, Parked
from unijob.errors import ConfigurationError, UnijobError, UnreadableMessage, suggestion
from unijob.store import factory
from unijob.store.base import Store
from unijob.store.lock import Lock

_UNNAMED = "?"
_IN_WORKERS = (
    "workers hold them; they come back when those stop gracefully, or after a kill at a running worker's "
    "visibility timeout or maintenance"
)
_MOST_REASONS = 200  # an error's text may differ for each job


class Category(NamedTuple):
    """The report counts the jobs of each category."""

    queue: str
    job: str
    state: str
    reason: str = ""
    selected: bool = True


class _Stays(Exception):
    """A message is not moved. It makes the migration incomplete only if it was `selected`."""

    def __init__(self, job: str, reason: str, *, selected: bool = True) -> None:
        self.job, self.reason, self.selected = job, reason, selected


@dataclass
class Migration:
    source: Adapter
    target: Adapter
    queues: Sequence[str]
    pattern: str | None = None
    native: bool = False
    dry_run: bool = False
    advance: Callable[[], None] = lambda: None
    """It is called before each message is looked at. No job is on both backends then, so it may raise to stop."""
    moved: Counter[Category] = field(default_factory=Counter)
    left: Counter[Category] = field(default_factory=Counter)
    _delayed_seen: Counter[str] = field(default_factory=Counter)
    _came_from: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def plan(
        source: Adapter, target: Adapter, queues: Sequence[str], pattern: str | None, native: bool, dry_run: bool
    ) -> "Migration":
        """Refuse what cannot work. Without `queues`, it covers them all."""
        require(source, Migrating)
        if not implements(target, FailedSet):
            raise lacks(target, "cannot keep jobs")
        if source.place() == target.place():
            raise ConfigurationError(f"--from and --to are the same backend, {source.name}; name two different ones.")
        if native:
            registry.require_jobs()
        known = sorted({*every_queue(source), *(queue for queue, _ in _set_aside_by(source))})
        for queue in queues:
            if queue not in known and not registry.is_known(queue):
                raise ConfigurationError(
                    f"{source.name} has no queue {queue!r}.{suggestion(queue, known)} It has: {', '.join(known)}. "
                    "Name any other in configure(queues=[...])."
                )
        return Migration(source, target, queues or known, pattern, native, dry_run)

    @property
    def complete(self) -> bool:
        return not any(category.selected for category in self.left)

    def run(self, before: dict[str, Counts]) -> dict[str, Counts]:
        """Move the jobs. `before` has the source's counts, and those from afterwards are returned."""
        with exclusively(self.source) as self._check_lock:
            for queue, waitlist in _set_aside_by(self.source):  # first, since they are older than those on the broker
                if queue in self.queues:
                    self._move_set_aside(queue, waitlist)
            require(self.source, Migrating).sweep_waiting(self.queues, self._choose, self._move)
            require(self.source, FailedSet).sweep_parked(self._move_parked)
        after = require(self.source, Inspecting).counts(self.queues)
        for queue in self.queues:
            stayed = sum(
                n for category, n in self.left.items() if (category.queue, category.state) == (queue, "delayed")
            )
            unseen = min((before[queue].delayed or 0) - self._delayed_seen[queue], (after[queue].delayed or 0) - stayed)
            if unseen > 0:  # Celery's and Dramatiq's own delayed tasks wait inside a worker
                self.left[Category(queue, _UNNAMED, "delayed", _IN_WORKERS, self.native)] = unseen
        store = _own_store(self.source)
        blocked = store.count_entries() if store else 0
        if blocked:
            reason = "they are blocked in this backend's own store; name that in store=, or let a worker run them"
            self.left[Category(_UNNAMED, _UNNAMED, "blocked", reason)] = blocked
        return after

    def _choose(self, waiting: Waiting) -> Envelope | None:
        self.advance()
        self._check_lock()
        if waiting.delayed:
            self._delayed_seen[waiting.queue] += 1
        try:
            envelope = self._fitted(self._read(waiting.content, waiting.queue))
        except _Stays as stays:
            self._leave(waiting.queue, "delayed" if waiting.delayed else "ready", stays)
            return None
        if waiting.queue != envelope.queue:
            self._came_from[envelope.id] = waiting.queue
        if self.dry_run:
            self._count(envelope)
            return None
        return envelope

    def _move(self, envelopes: list[Envelope]) -> None:
        for target, its_envelopes in groupby(envelopes, self._target_for):
            for batch in batches(its_envelopes, target.batch_size):
                target.send(batch)
        for envelope in envelopes:
            self._count(envelope)

    def _target_for(self, envelope: Envelope) -> Adapter:
        """On its host's own backend, a bridged task is native again."""
        tasks = registry.bridge_named(envelope.bridge)
        return tasks.adapter_for(self.target) if tasks else self.target

    def _move_set_aside(self, queue: str, waitlist: Waitlist) -> None:
        """Move the jobs that a stock worker took from a paused queue. The lock keeps a resume from sending them too."""
        lock = Lock(waitlist.store, waitlist.name)
        while not lock.renew():
            time.sleep(0.05)
        try:
            for entry, payload in waitlist.store.entries(waitlist.name, page=50):
                lock.check()
                if envelope := self._choose(Waiting(queue, payload)):
                    self._move([envelope])
                    waitlist.store.remove_entry(waitlist.name, entry)
        finally:
            lock.release()

    def _move_parked(self, parked: Parked) -> bool:
        if parked.queue not in self.queues:
            return False
        self.advance()
        self._check_lock()
        try:
            self._select(parked.job or _UNNAMED)
            if parked.job:
                self._fitted(self._read(parked.payload, parked.queue))
        except _Stays as stays:
            self._leave(parked.queue, "parked", stays)
            return False
        if not self.dry_run:
            self.target.park(parked)
        self.moved[Category(parked.queue, parked.job or _UNNAMED, "parked")] += 1
        return not self.dry_run

    def _read(self, content: str | bytes | Callable[[], Native | str], queue: str) -> Envelope:
        found = self._decode(content) if callable(content) else content
        if isinstance(found, Native):
            return self._convert(found, queue)
        try:
            envelope = Envelope.loads(found)
        except UnreadableMessage as error:
            raise _Stays(_UNNAMED, str(error), selected=self.pattern is None) from None
        if envelope.job in (SWEEP, WAKE, PACE, RECORD) and settings().store is None:
            raise _Stays(envelope.job, "it belongs to this backend's own store", selected=envelope.job == RECORD)
        self._select(envelope.job)
        if envelope.flow and settings().store is None:
            raise _Stays(envelope.job, "its flow is in this backend's own store; name that in store=")
        if self._own_cancels and self._own_cancels.cover(envelope):
            raise _Stays(envelope.job, "it is cancelled in this backend's own store", selected=False)
        return envelope

    @cached_property
    def _own_cancels(self) -> Requests | None:
        """These are the cancels in the source's own store, of which the target's workers would not hear."""
        store = _own_store(self.source)
        return Requests(store).fresh() if store else None

    def _decode(self, read: Callable[[], Native | str]) -> Native | str:
        if not self.native:
            raise _Stays(_UNNAMED, "native tasks move only with --native", selected=False)
        try:
            return read()
        except Exception as error:  # its text may quote the message
            raise _Stays(_UNNAMED, f"the backend's decoder cannot read it ({type(error).__name__})") from None

    def _convert(self, native: Native, queue: str) -> Envelope:
        """A bridge carries the message whole. Without one, only a job of the same name can take its arguments."""
        job = registry.find(native.name)
        names = [native.name, job.name] if job else [native.name]
        self._select(*names)
        tasks = next((each for each in registry.bridges() if each.bridge.is_own(self.source)), None)
        if native.ties and not tasks:
            raise _Stays(native.name, f"it {native.ties}")
        try:
            if tasks and native.content:
                return settings().keys.seal(tasks.carry(native.content(), queue))
            return settings().keys.seal(convert(native))
        except Exception as error:  # a function for its queue may raise anything
            raise _Stays(native.name, str(error if isinstance(error, UnijobError) else Failure.of(error))) from None

    def _select(self, *names: str) -> None:
        if self.pattern and not any(fnmatchcase(name, self.pattern) for name in names):
            raise _Stays(names[0], "not selected", selected=False)

    def _fitted(self, envelope: Envelope) -> Envelope:
        target = self._target_for(envelope)
        job = registry.job_of(envelope)
        try:
            if job:
                for refusal in job.refusals(target):
                    raise refusal
            return check_capabilities(envelope, registry.options_of(envelope.job), target)
        except UnijobError as error:
            raise _Stays(envelope.job, str(error).removeprefix(f"{envelope.job}: ")) from None

    def _count(self, envelope: Envelope) -> None:
        delayed = envelope.run_at and envelope.run_at > _clock.now()
        came_from = self._came_from.pop(envelope.id, None)
        note = f"it was on the queue {came_from}" if came_from else ""
        self.moved[Category(envelope.queue, envelope.job, "delayed" if delayed else "ready", note)] += 1

    def _leave(self, queue: str, state: str, stays: _Stays) -> None:
        category = Category(queue, stays.job, state, stays.reason, stays.selected)
        if category not in self.left and len(self.left) >= _MOST_REASONS:
            category = category._replace(job=_UNNAMED, reason="other reasons")
        self.left[category] += 1


def _own_store(source: Adapter) -> Store | None:
    """Return the store on the source's own server, unless `store=` names one that both backends share."""
    store = None if settings().store else factory.implied_by(source, settings().queue_prefix)
    return store if store and store.exists() else None


def _set_aside_by(source: Adapter) -> list[tuple[str, Waitlist]]:
    """Return the queues from which the source's stock workers have set paused jobs aside, with their waitlists."""
    shared = settings().opened_store if settings().store else None
    store = shared or _own_store(source)
    if not store:
        return []
    return [
        (aside.queue, Waitlist(store, name))
        for name, aside in Pauses(store).read().aside.items()
        if not shared or settings().named(backend_of(aside)).place() == source.place()
    ]
