"""A host's Huey storage, whichever that is. Jobs go through its own queue.

The store keeps the delayed, the running and the parked ones: Huey's schedule depends on each consumer's time zone, it
forgets a task as it hands it out, and its results are there to be flushed. Without a store, those have to do.
"""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import cached_property, partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from huey import Huey
from huey.constants import EmptyData
from huey.storage import RedisStorage, SqliteStorage

from unijob._fork import ClosedAtFork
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
from unijob.errors import ConfigurationError
from unijob_engine import cursors
from unijob_engine.cursors import MessageCursor
from unijob_engine.parking import key_of, oldest_first
from unijob_engine.redis.cursor import Entry, RedisCursor
from unijob_engine.sqlite import file
from unijob_engine.sqlite.cursor import SqlCursor, aside
from unijob_engine.timeouts import url_of
from unijob_huey import leased
from unijob_huey.compat import postgresql_url
from unijob_huey.native import content_of, is_due_later

_FAILED = "unijob:failed:"
_NO_STORE = (
    "Without a store, a killed worker's job is lost, delays depend on the consumers' time zones, and flushing Huey's "
    "results deletes parked jobs. Give configure(store=URL), or for PostgreSQL install unijob[store]."
)
_FIXES = {
    "queue": 'A Huey has one queue; send the job there with configure(overrides={"*": {"queue": "default"}}).',
    "priority": "This storage has no priorities; use PriorityRedisHuey or SqliteHuey.",
}
_SUPPLIED = frozenset({"delay", "timeout", "retry"})
_UNGUARDED = nullcontext()
_STAMP = 8  # the bytes of time before a message in a Redis queue with priorities


class HostStorage(Adapter):
    def __init__(self, huey: Huey, task: Any) -> None:
        self._huey = huey
        self._task = task
        self._guard = ClosedAtFork(self._close_file)
        self.name = huey.name
        self.store_scope = "" if huey.name == "huey" else f"huey {huey.name}"
        self._stem = f"unijob-attached.huey.{huey.name}:"

    @cached_property
    def holding(self) -> Holding | None:
        return Holding.of(self, f"huey {self.name}", self._push)

    def promote_due(self) -> None:
        if self.holding:
            self.holding.promote_due()

    def capabilities(self, queue: str) -> Capabilities:
        priority = bool(self._huey.storage.priority)
        return Capabilities(
            queue=queue == DEFAULT_QUEUE,
            priority=priority,
            timeout=TimeoutLevel.PYTHON,
            fixes=_FIXES,
            supplied=_SUPPLIED,
        )

    def send(self, envelopes: Sequence[Envelope]) -> None:
        for envelope in envelopes:
            if not (envelope.run_at and self.holding and self.holding.delay(envelope)):
                try:
                    with self._guard.using() if isinstance(self._huey.storage, SqliteStorage) else _UNGUARDED:
                        self._huey.enqueue(self._task_for(envelope))
                except Exception:
                    with self._storage():  # only now, since it costs a tenth of a send
                        raise

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        for envelope in envelopes:
            if not (self.holding and self.holding.delay(envelope)):
                self._push(envelope, front)

    def _push(self, envelope: Envelope, front: bool) -> None:
        task = self._task_for(envelope)
        data = self._huey.serialize_task(task)
        with self._storage(draining=True) as storage:
            if front and not storage.priority and isinstance(storage, RedisStorage):
                storage.conn.rpush(storage.queue_key, data)
            else:  # half a step puts it ahead of its equals
                ahead = front and isinstance(storage, RedisStorage | SqliteStorage)
                storage.enqueue(data, task.priority + 0.5 if ahead else task.priority)

    def _task_for(self, envelope: Envelope) -> Any:
        due = None if self.holding else envelope.run_at
        eta = due and (due if self._huey.utc else due.astimezone())
        return self._task.task_class(
            (envelope.job, envelope.dumps()),
            id=os.urandom(16).hex(),
            eta=eta and eta.replace(tzinfo=None),
            # Huey runs the largest first, and the host's tasks have 0 unless they say otherwise.
            priority=DEFAULT_PRIORITY - envelope.priority if self._huey.storage.priority else None,
        )

    def park(self, parked: Parked) -> None:
        if self.holding:
            return self.holding.park(parked)
        with self._storage(draining=True) as storage:
            return storage.put_data(_FAILED + key_of(parked), parked.dumps())  # type: ignore[no-any-return]

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        later = self._due_later()
        with self._storage() as storage:
            running = storage.running() if hasattr(storage, "running") else None
            ready, delayed = max(storage.queue_size() - later, 0) + self._aside(), storage.schedule_size() + later
        held: Any = self.holding.counts(DEFAULT_QUEUE) if self.holding else Counts(0, 0, 0, 0)
        running = held.running or None if running is None else running  # the host's own tasks leave no record
        ours = Counts(ready + held.ready, delayed + held.delayed, running, sum(1 for _ in self._failed()) + held.failed)
        return {queue: ours if queue == DEFAULT_QUEUE else Counts(0, 0, 0, 0) for queue in queues}

    def sweep_parked(self, visit: Callable[[Parked], bool]) -> None:
        for key in oldest_first(self._failed):
            self._visit(key, visit)
        if self.holding:
            self.holding.sweep_parked(visit)

    def find_parked(self, id: str, visit: Callable[[Parked], bool]) -> None:
        """Those among Huey's results are found only by reading them all."""
        if self.holding:
            self.holding.find_parked(id, visit)

    def parked_page(self, after: str, most: int) -> tuple[list[Parked], str]:
        """Those among Huey's results come first."""
        keys = sorted(self._failed()) if not after or after.isdecimal() else []
        found, end = list[Parked](), offset(after) + most
        for key in keys[offset(after) : end]:
            self._visit(key, lambda parked: bool(found.append(parked)))  # type: ignore[func-returns-value]
        if len(keys) > end or not self.holding:
            return found, str(end) * (len(keys) > end)
        held, following = self.holding.parked_page("" if after.isdecimal() else after, most)
        return found + held, following

    def _visit(self, key: str, visit: Callable[[Parked], bool]) -> None:
        with self._storage() as storage:
            record = storage.peek_data(key)
        if record is not EmptyData and visit(Parked.loads(bytes(record), DEFAULT_QUEUE)):
            with self._storage(draining=True) as storage:
                storage.delete_data(key)

    def sweep_waiting(self, queues: Sequence[str], choose: Choose, move: Move) -> None:
        if DEFAULT_QUEUE in queues:
            cursors.sweep(self._cursors(), choose, move)
            if self.holding:
                self.holding.sweep_delayed([DEFAULT_QUEUE], choose, move)

    def browse(self, queue: str, *, delayed: bool) -> Iterator[Waiting]:
        if queue == DEFAULT_QUEUE:
            yield from cursors.browse(self._cursors(), delayed=delayed)
            yield from self.holding.browse(queue, delayed=delayed) if self.holding else ()

    def heads(self, queue: str) -> list[Waiting]:
        due = islice(self.holding.browse(queue, delayed=False), 1) if self.holding else ()
        return [*cursors.heads(self._cursors()), *due]

    def _due_later(self) -> int:
        if isinstance(self._huey.storage, RedisStorage | SqliteStorage):
            return cursors.due_later(self._cursors())
        with self._storage() as storage:
            return sum(is_due_later(self._huey, data) for data in storage.enqueued_items(cursors.SEARCHED))

    def verdict(self, queues: Sequence[str]) -> Verdict:
        if hasattr(self._huey.storage, "running"):
            return Verdict(True)
        return Verdict(None, "Huey keeps no record of running tasks. Stop its consumers, and rely on the counts.")

    def store(self) -> str | Callable[[], object] | None:
        storage = self._huey.storage
        if isinstance(storage, RedisStorage):
            return lambda: _redis().borrow("huey", storage.conn)[1]
        return file.url_of(Path(storage.filename)) if isinstance(storage, SqliteStorage) else postgresql_url(storage)

    def place(self) -> Hashable:
        with self._storage() as storage:
            if isinstance(storage, RedisStorage):
                return _redis().place_of(storage.conn), storage.queue_key
            return Path(storage.filename).resolve() if isinstance(storage, SqliteStorage) else id(storage), storage.name

    def risks(self, queues: Sequence[str]) -> list[str]:
        with self._storage() as storage:
            risks = _redis().durability_risks(storage.conn) if isinstance(storage, RedisStorage) else []
        if not self.holding:
            return [*risks, _NO_STORE]
        if not hasattr(storage, "running"):
            name = f"Leased{type(storage).__name__.removesuffix('Storage')}Huey"
            mend = f" Use unijob_huey.{name}." if hasattr(leased, name) else ""
            risks.append(
                f"Huey deletes a task as it hands it out, so a kill in the moment before it starts loses it.{mend}"
            )
        return risks

    def _failed(self) -> Iterator[str]:
        """The keys of parked jobs. Huey's own way to list them loads every result that the host has."""
        with self._storage() as storage:
            if isinstance(storage, RedisStorage) and isinstance(storage.result_key, str):  # results share one hash
                yield from _redis().fields_of(storage.conn, storage.result_key, f"{_FAILED}*")
            elif isinstance(storage, SqliteStorage):
                with storage.db() as db:
                    query = "select key from kv where queue = ? and key glob ?"
                    yield from (key for (key,) in db.execute(query, (storage.name, f"{_FAILED}*")))
            else:
                yield from (key for key in storage.result_items() if key.startswith(_FAILED))

    def _cursors(self) -> Sequence[MessageCursor]:
        storage = self._huey.storage

        def read(delayed: bool, data: bytes, rank: float) -> Waiting:
            return Waiting(DEFAULT_QUEUE, content_of(self._huey, data), delayed or is_due_later(self._huey, data))

        def read_all(delayed: bool, skip: int, entries: list[Entry]) -> list[Waiting]:
            return [read(delayed, item[skip:], score) for item, score in entries]

        if isinstance(storage, SqliteStorage):
            tables = {"task": False, "schedule": True}
            return [
                SqlCursor(self._connection, name, storage.name, partial(read, late)) for name, late in tables.items()
            ]
        if not isinstance(storage, RedisStorage):
            raise ConfigurationError(
                f"The waiting jobs of a {type(storage).__name__} cannot be listed or moved; let its consumer drain it."
            )
        ready = partial(read_all, False, _STAMP if storage.priority else 0)
        return [
            RedisCursor(self._connection, storage.queue_key, "Z" if storage.priority else "R", self._stem, ready),
            RedisCursor(
                self._connection, storage.schedule_key, "Z", self._stem, partial(read_all, True, 0), timed=True
            ),
        ]

    def _aside(self) -> int:
        storage = self._huey.storage
        if not isinstance(storage, RedisStorage | SqliteStorage):
            return 0
        with self._connection() as at:
            return (
                int(at.zcard(f"{self._stem}moving"))
                if isinstance(storage, RedisStorage)
                else len(aside(at, storage.name))
            )

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        """A Redis client, or a SQLite transaction."""
        with self._storage(draining=True) as storage:
            if isinstance(storage, RedisStorage):
                yield storage.conn
            else:
                with storage.db(commit=True) as db:
                    try:
                        yield db
                    except KeyboardInterrupt:  # Huey rolls back only after an Exception
                        storage.conn.rollback()
                        raise

    @contextmanager
    def _storage(self, *, draining: bool = False) -> Iterator[Any]:
        storage = self._huey.storage
        if draining and isinstance(storage, RedisStorage):
            storage = copy(storage)
            storage.conn = _redis().draining(storage.conn)
        guard = self._guard.using() if isinstance(storage, SqliteStorage) else _UNGUARDED
        with self._url.translating(Exception), guard:  # each storage has errors of its own
            try:
                yield storage
            except Exception as error:
                if isinstance(storage, RedisStorage) and _redis().is_read_only(error):  # after a failover
                    storage.conn.connection_pool.disconnect(inuse_connections=False)
                raise

    def _close_file(self) -> None:
        if isinstance(storage := self._huey.storage, SqliteStorage) and storage.filename != ":memory:":
            storage.close()

    @cached_property
    def _url(self) -> BackendURL:
        storage = self._huey.storage
        redis = isinstance(storage, RedisStorage)
        return _redis().url_for("huey", storage.conn) if redis else url_of("huey", "", None, None, self._huey.name)


def _redis() -> Any:
    """Only a Huey on Redis has that client."""
    return import_module("unijob_engine.redis.client")
