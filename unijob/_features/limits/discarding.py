"""`on_conflict="discard"`: dropping a new job while enough live ones stand in for it.

A record lists the jobs that were accepted for one key and one context. It cannot know of a purge, a cancel or an
expiry, so before a job is dropped, each of those that would stand in for it has to be found alive.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Literal, TypeVar

import msgspec

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Browsing, Consuming, Inspecting, implements, require
from unijob._adapter.waiting import Waiting
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._features.base import backend_name, digest
from unijob._features.cancel.requests import is_cancelled
from unijob._features.gates.keys import limit_keys
from unijob._features.limits.semaphore import Semaphore, Slots
from unijob._features.pause.aside import waitlist_of
from unijob._features.pause.pauses import Pauses
from unijob._features.rates.pacer import Pacer
from unijob._features.waitlist import Waitlist
from unijob._serialization.envelope import Envelope
from unijob._timings import timings
from unijob.errors import BrokerError, ConfigurationError, UnreadableMessage
from unijob.store.base import Store

T = TypeVar("T")

_SENDING = 30.0  # longer than a send may take
_OVERDUE = 3600.0  # a job that its backend has lost must not have its successors dropped for ever
_KEPT = 30 * 86_400.0  # after a job was due or last seen; only one that was lost or purged leaves its record so long
_SEARCHED = 200  # messages of a queue, for a job that is not yet overdue
_SHORT_SEARCH = 20
_IN_TRANSIT = 0.1  # from a broker to a slot, a job is nowhere to be seen

Phase = Literal["sending", "sent", "taken"]


class StandIn(msgspec.Struct):
    """An accepted job that has not ended."""

    envelope: str
    """Without its arguments and its context."""
    backend: str
    phase: Phase
    due: float
    trusted_until: float = 0
    """Until then it counts without being looked for."""


Jobs = dict[str, StandIn]


class StandIns:
    """The jobs that stand in for one call, under one key of its limit."""

    def __init__(self, store: Store, adapter: Adapter, job: Declaration, key: str, envelope: Envelope) -> None:
        assert job.options.limit
        self._store, self._adapter, self._job, self._envelope = store, adapter, job, envelope
        self._to = job.options.limit.to
        self._semaphore = Semaphore.of(store, adapter, key, envelope.queue, job.name, self._to)
        self._key = f"discard:{digest(f'{key} {envelope.context_key}')}"

    @staticmethod
    def of(store: Store, adapter: Adapter, job: Declaration, envelope: Envelope) -> list["StandIns"]:
        """The list is empty for a job that is never dropped."""
        limit = job.options.limit
        if not limit or limit.on_conflict != "discard" or (limit.key and not envelope.limit_key):
            return []
        return [StandIns(store, adapter, job, key, envelope) for key in limit_keys(store, job, envelope)]

    def admit(self) -> bool:
        """Add the job and return True, unless there are enough others."""
        slots = self._semaphore.read()
        unlisted = self._unlisted(slots)
        listed = self._read()
        dead: Jobs = {}
        if len({*listed, *unlisted} - {self._envelope.id}) >= self._to:
            dead = self._dead_among(listed, slots)
            unlisted = {
                id
                for id in unlisted - listed.keys()
                if not is_cancelled(self._store, id, job=self._job.name, enqueued_at=None, flow=None)
            }

        def admit(jobs: Jobs) -> bool:
            for id, stand_in in dead.items():
                if jobs.get(id) == stand_in:  # if it has moved on since, it lives
                    del jobs[id]
            if len({*jobs, *unlisted} - {self._envelope.id}) >= self._to:
                return False
            jobs[self._envelope.id] = self._stand_in("sending", _SENDING)
            return True

        return self._change(admit)

    def note_sending(self) -> None:
        """Note that its next run is about to be sent."""
        self._change(lambda jobs: jobs.update({self._envelope.id: self._stand_in("sending", _SENDING)}))

    def note_sent(self) -> None:
        """Note that the broker has confirmed it, unless a worker has taken it by now."""

        def confirm(jobs: Jobs) -> None:
            stand_in = jobs.get(self._envelope.id)
            if stand_in and stand_in.phase == "sending":
                stand_in.phase, stand_in.trusted_until = "sent", 0

        self._change(confirm)

    def note_taken(self) -> None:
        """Note that a worker has it. From here on, the store knows where it is."""
        self._change(lambda jobs: jobs.update({self._envelope.id: self._stand_in("taken", timings.renew)}))

    def remove(self) -> None:
        self._change(lambda jobs: jobs.pop(self._envelope.id, None))

    def _unlisted(self, slots: Slots) -> set[str]:
        """Return the ids of the running jobs, which may be others of its group, and of those that 0.3.0 accepted."""
        context = self._envelope.context_key
        running = {lease.job for lease in slots.running.values() if lease.context == context and not lease.doubted}
        return running if context else running | slots.admitted.keys()

    def _dead_among(self, listed: Jobs, slots: Slots) -> Jobs:
        """Return those that no longer count. It stops looking once enough are known to live."""
        dead: Jobs = {}
        alive = 0
        for id, stand_in in listed.items():
            if id == self._envelope.id:
                continue
            if not self._lives(stand_in, slots):
                dead[id] = stand_in
                continue
            alive += 1
            if alive >= self._to:
                break
        return dead

    def _lives(self, stand_in: StandIn, slots: Slots) -> bool:
        it, now = Envelope.loads(stand_in.envelope), self._store.now()
        if is_cancelled(self._store, it.id, job=it.job, enqueued_at=it.enqueued_at.timestamp(), flow=it.flow):
            return False
        if any(lease.job == it.id and not lease.doubted for lease in slots.running.values()):
            return True
        if it.expires_at and it.expires_at < _clock.now():
            return False
        if now < stand_in.trusted_until or it.id in slots.woken:
            return True
        adapter = settings().named(stand_in.backend) if stand_in.backend in settings().names else self._adapter
        found = self._find(adapter, it, stand_in)
        if found is False:
            _clock.sleep(_IN_TRANSIT)
            found = self._find(adapter, it, stand_in)
        if found is None:
            return stand_in.phase != "taken" and now < stand_in.due + _OVERDUE
        return found

    def _find(self, adapter: Adapter, it: Envelope, stand_in: StandIn) -> bool | None:
        """Return whether the store or the broker has that job, or None where they cannot tell."""
        if self._is_in_the_store(adapter, it):
            return True
        most = _SEARCHED if self._store.now() < stand_in.due + _OVERDUE else None
        try:
            searched = 0
            for searched, waiting in enumerate(islice(_waiting_on(adapter, it), most), 1):
                if _is_job(waiting, it.id):
                    if searched > _SHORT_SEARCH:
                        self._trust(it.id, min(searched / _SEARCHED, 60))
                    return True
            if searched == most:
                self._trust(it.id, 1)
                return None
            if not _may_have_fetched_ahead(adapter, it.queue):
                return False
        except (BrokerError, ConfigurationError):  # it is down, or cannot show a message without handing it out
            pass
        return None

    def _is_in_the_store(self, adapter: Adapter, it: Envelope) -> bool:
        store, job = self._store, registry.find(it.job) or self._job
        to = job.options.limit.to if job.options.limit else self._to
        for key in limit_keys(store, job, it):
            if Semaphore.of(store, adapter, key, it.queue, job.name, to).waitlist.holds(it):
                return True
        if any(pacer.holds(it) for pacer in Pacer.all(store, adapter, job, it)):
            return True
        if adapter.skips_paused_queues:
            return False
        return Waitlist(store, waitlist_of(Pauses.of(store), adapter, it.queue)).holds(it)

    def _trust(self, id: str, seconds: float) -> None:
        """Spare the next calls a long search."""

        def trust(jobs: Jobs) -> None:
            if id in jobs:
                jobs[id].trusted_until = self._store.now() + seconds

        self._change(trust)

    def _stand_in(self, phase: Phase, trusted_for: float) -> StandIn:
        it, now = self._envelope, self._store.now()
        bare = Envelope(
            v=it.v,
            id=it.id,
            job=it.job,
            queue=it.queue,
            priority=it.priority,
            enqueued_at=it.enqueued_at,
            run_at=it.run_at,
            expires_at=it.expires_at,
            limit_key=it.limit_key,
            rate_key=it.rate_key,
            flow=it.flow,
            arguments=msgspec.Raw(b"null"),
        )
        due = max(it.run_at.timestamp(), now) if it.run_at else now
        return StandIn(bare.dumps(), backend_name(self._adapter), phase, due, now + trusted_for)

    def _read(self) -> Jobs:
        return msgspec.json.decode(self._store.read(self._key) or b"{}", type=Jobs)

    def _change(self, function: Callable[[Jobs], T]) -> T:
        def apply(old: bytes | None) -> tuple[bytes, float, T]:
            jobs = msgspec.json.decode(old or b"{}", type=Jobs)
            value = function(jobs)
            now = self._store.now()
            seconds = max((max(each.due - now, 0) + _KEPT for each in jobs.values()), default=0)
            return msgspec.json.encode(jobs), seconds, value

        return self._store.change(self._key, apply)


def _waiting_on(adapter: Adapter, it: Envelope) -> Iterator[Waiting]:
    """The delayed messages come first, since a job moves from there to the ready ones."""
    browsing = require(adapter, Browsing)
    if it.run_at:
        yield from browsing.browse(it.queue, delayed=True)
    yield from browsing.browse(it.queue, delayed=False)


def _may_have_fetched_ahead(adapter: Adapter, queue: str) -> bool:
    """A stock worker takes messages before it runs them, and those can at best be counted."""
    counts = None if implements(adapter, Consuming) else require(adapter, Inspecting).counts([queue])
    return counts is not None and counts[queue].running != 0


def _is_job(waiting: Waiting, id: str) -> bool:
    content = waiting.content
    if callable(content):
        return False
    if id.encode() not in (content.encode(errors="replace") if isinstance(content, str) else content):
        return False
    try:
        return Envelope.loads(content).id == id
    except UnreadableMessage:
        return False
