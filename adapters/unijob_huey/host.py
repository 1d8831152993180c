"""A host's Huey, by the calls that every storage has. Jobs go through its own queue.

The store keeps the delayed, the running and the parked ones: Huey's schedule depends on each consumer's time zone, it
forgets a task as it hands it out, and its results are there to be flushed. Without a store, those have to do.
"""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any

from huey import Huey
from huey.constants import EmptyData

from unijob.adapter import (
    DEFAULT_PRIORITY,
    DEFAULT_QUEUE,
    Adapter,
    BackendURL,
    Capabilities,
    Choose,
    Counts,
    Envelope,
    Holding,
    Move,
    Parked,
    TimeoutLevel,
    Verdict,
    Waiting,
    offset,
)
from unijob.errors import BrokerError, ConfigurationError
from unijob_engine import cursors
from unijob_engine.cursors import MessageCursor
from unijob_engine.parking import key_of, oldest_first
from unijob_engine.timeouts import url_of
from unijob_huey import leased
from unijob_huey.compat import postgresql_url
from unijob_huey.leased.base import Leasing
from unijob_huey.native import content_of, is_due_later

FAILED = "unijob:failed:"
"""Starts the key of a parked job that lies among Huey's results."""

HALF_A_STEP = 0.5
"""Added to a priority, it puts a job ahead of its equals, and of no others."""

_NO_STORE = (
    "Without a store, a killed worker's job is lost, delays depend on the consumers' time zones, and flushing Huey's "
    "results deletes parked jobs. Give configure(store=URL), or for PostgreSQL install unijob[store]."
)
_FIXES = {
    "queue": 'A Huey has one queue; send the job there with configure(overrides={"*": {"queue": "default"}}).',
    "priority": "This storage has no priorities; use PriorityRedisHuey or SqliteHuey.",
}
_SUPPLIED = frozenset({"delay", "timeout", "retry"})
_NOTHING = Counts(0, 0, 0, 0)


class HostOnAnyStorage(Adapter):
    """The subclasses for Redis and SQLite can also list and move the jobs that wait."""

    def __init__(self, huey: Huey, task: Any) -> None:
        self._huey = huey
        self._task = task
        self.name = huey.name
        self.store_scope = "" if huey.name == "huey" else f"huey {huey.name}"

    @cached_property
    def holding(self) -> Holding | None:
        return Holding.of(self, f"huey {self.name}", self._push, [DEFAULT_QUEUE])

    def promote_due(self) -> None:
        if self.holding:
            self.holding.promote_due()

    def capabilities(self, queue: str) -> Capabilities:
        return Capabilities(
            queue=queue == DEFAULT_QUEUE,
            priority=bool(self._huey.storage.priority),
            timeout=TimeoutLevel.PYTHON,
            fixes=_FIXES,
            supplied=_SUPPLIED,
        )

    def send(self, envelopes: Sequence[Envelope]) -> None:
        for position, envelope in enumerate(envelopes):
            try:
                self._send(envelope)
            except BrokerError as error:
                error.confirmed = frozenset(sent.id for sent in envelopes[:position])
                raise

    def _send(self, envelope: Envelope) -> None:
        if envelope.run_at and self.holding and self.holding.delay(envelope):
            return
        try:
            self._enqueue(self._task_for(envelope))
        except Exception:
            with self._storage():  # It translates the error. Entered for every send, it would add a tenth.
                raise

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        for position, envelope in enumerate(envelopes):
            try:
                if self.holding:
                    self.holding.resend(envelope, front=front)
                else:
                    self._push(envelope, front)
            except BrokerError as error:
                error.confirmed = frozenset(sent.id for sent in envelopes[:position])
                raise

    def _push(self, envelope: Envelope, front: bool) -> None:
        task = self._task_for(envelope)
        data = self._huey.serialize_task(task)
        with self._storage(draining=True) as storage:
            if front:
                self._push_to_front(storage, data, task.priority)
            else:
                storage.enqueue(data, task.priority)

    def _task_for(self, envelope: Envelope) -> Any:
        # Huey runs the largest first, and the host's tasks have 0 unless they say otherwise.
        priority = DEFAULT_PRIORITY - envelope.priority if self._huey.storage.priority else None
        return self._task.task_class(
            (envelope.job, envelope.dumps()), id=os.urandom(16).hex(), eta=self._eta(envelope), priority=priority
        )

    def _eta(self, envelope: Envelope) -> datetime | None:
        """Return its due time as Huey writes it, if Huey's own schedule has to hold the job."""
        if envelope.run_at is None or self.holding:
            return None
        due = envelope.run_at if self._huey.utc else envelope.run_at.astimezone()
        return due.replace(tzinfo=None)

    def park(self, parked: Parked) -> None:
        if self.holding:
            self.holding.park(parked)
            return
        with self._storage(draining=True) as storage:
            storage.put_data(FAILED + key_of(parked), parked.dumps())

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        counts = self._counts()
        return {queue: counts if queue == DEFAULT_QUEUE else _NOTHING for queue in queues}

    def _counts(self) -> Counts:
        held: Any = self.holding.counts(DEFAULT_QUEUE) if self.holding else _NOTHING
        due_later = self._count_due_later()
        with self._storage() as storage:
            ready = max(storage.queue_size() - due_later, 0) + self._count_set_aside()
            delayed = storage.schedule_size() + due_later
            # The host's own tasks leave no record, so where we have none, the number is unknown.
            running = held.running or None
            if isinstance(storage, Leasing):
                running = storage.running()
        failed = sum(1 for _ in self._failed_keys())
        return Counts(ready + held.ready, delayed + held.delayed, running, failed + held.failed)

    def sweep_parked(self, visit: Callable[[Parked], bool]) -> None:
        for key in oldest_first(self._failed_keys):
            parked = self._read_parked(key)
            if parked and visit(parked):
                with self._storage(draining=True) as storage:
                    storage.delete_data(key)
        if self.holding:
            self.holding.sweep_parked(visit)

    def find_parked(self, id: str, visit: Callable[[Parked], bool]) -> None:
        """The jobs that are parked among Huey's results are found only by reading them all."""
        if self.holding:
            self.holding.find_parked(id, visit)

    def parked_page(self, after: str, most: int) -> tuple[list[Parked], str]:
        """The jobs that are parked among Huey's results come first. A place among those is a number."""
        found: list[Parked] = []
        if not after or after.isdecimal():
            keys = sorted(self._failed_keys())
            end = offset(after) + most
            found = [parked for parked in map(self._read_parked, keys[offset(after) : end]) if parked]
            if len(keys) > end:
                return found, str(end)
            after = ""
        if not self.holding:
            return found, ""
        held, following = self.holding.parked_page(after, most)
        return found + held, following

    def _read_parked(self, key: str) -> Parked | None:
        with self._storage() as storage:
            record = storage.peek_data(key)
        return None if record is EmptyData else Parked.loads(bytes(record), DEFAULT_QUEUE)

    def sweep_waiting(self, queues: Sequence[str], choose: Choose, move: Move) -> None:
        if DEFAULT_QUEUE in queues:
            cursors.sweep(self._cursors(), choose, move)
            if self.holding:
                self.holding.sweep_delayed([DEFAULT_QUEUE], choose, move)

    def browse(self, queue: str, *, delayed: bool) -> Iterator[Waiting]:
        if queue == DEFAULT_QUEUE:
            yield from cursors.browse(self._cursors(), delayed=delayed)
            if self.holding:
                yield from self.holding.browse(queue, delayed=delayed)

    def heads(self, queue: str) -> list[Waiting]:
        heads = cursors.heads(self._cursors())
        if self.holding:
            heads += islice(self.holding.browse(queue, delayed=False), 1)
        return heads

    def verdict(self, queues: Sequence[str]) -> Verdict:
        if isinstance(self._huey.storage, Leasing):
            return Verdict(True)
        return Verdict(None, "Huey keeps no record of running tasks. Stop its consumers, and rely on the counts.")

    def risks(self, queues: Sequence[str]) -> list[str]:
        if not self.holding:
            return [_NO_STORE]
        if isinstance(self._huey.storage, Leasing):
            return []
        risk = "Huey deletes a task as it hands it out, so a kill in the moment before it starts loses it."
        leased_class = f"Leased{type(self._huey.storage).__name__.removesuffix('Storage')}Huey"
        if leased_class in leased.__all__:
            risk += f" Use unijob_huey.{leased_class}."
        return [risk]

    def _read_waiting(self, data: bytes, *, scheduled: bool) -> Waiting:
        delayed = scheduled or is_due_later(self._huey, data)
        return Waiting(DEFAULT_QUEUE, content_of(self._huey, data), delayed)

    # The methods below differ for each storage.

    def store(self) -> str | Callable[[], object] | None:
        return postgresql_url(self._huey.storage)

    def place(self) -> Hashable:
        return id(self._huey.storage), self._huey.storage.name

    def _enqueue(self, task: Any) -> None:
        self._huey.enqueue(task)

    def _push_to_front(self, storage: Any, data: bytes, priority: Any) -> None:
        """An unknown storage may take only whole priorities, so the job goes to the back."""
        storage.enqueue(data, priority)

    def _count_due_later(self) -> int:
        """Count the host's delayed tasks that are still in the queue, where Huey puts them first."""
        with self._storage() as storage:
            return sum(1 for data in storage.enqueued_items(cursors.SEARCHED) if is_due_later(self._huey, data))

    def _count_set_aside(self) -> int:
        """Count the messages that a migration has taken, and not yet handed over."""
        return 0

    def _failed_keys(self) -> Iterator[str]:
        """Huey's own way to list keys loads every result that the host has."""
        with self._storage() as storage:
            yield from (key for key in storage.result_items() if key.startswith(FAILED))

    def _cursors(self) -> Sequence[MessageCursor]:
        kind = type(self._huey.storage).__name__
        raise ConfigurationError(f"The waiting jobs of a {kind} cannot be listed or moved; let its consumer drain it.")

    @contextmanager
    def _storage(self, *, draining: bool = False) -> Iterator[Any]:
        """Give Huey's storage, and turn its errors into BrokerError. With `draining`, a full one takes writes too."""
        with self._url.translating(Exception):  # each storage has errors of its own
            yield self._huey.storage

    @cached_property
    def _url(self) -> BackendURL:
        return url_of("huey", "", None, None, self._huey.name)
