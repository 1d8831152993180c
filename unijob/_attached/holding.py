"""Keeping a host's delayed, running and parked jobs in the store, where its broker has no safe place for them."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from hashlib import sha256

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Counts, Visit
from unijob._adapter.waiting import Choose, Move, Waiting
from unijob._config.settings import settings
from unijob._execute.answer import JobFailed
from unijob._fork import PerProcess
from unijob._leases import Reaper
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import BrokerError, ConfigurationError, StoreError, UnreadableMessage
from unijob.store import factory
from unijob.store.base import HELD, Store
from unijob.store.lock import Lock

_PAGE = 50
_NAME = 12  # characters of a process's name, with which the entries of its running jobs start

Publish = Callable[[Envelope, bool], None]
"""Puts a job that is due on its queue; at the front, if it can and is told to."""


class Holding:
    """Each queue has a waitlist for each state. An entry starts with its due time, process or time of failure."""

    def __init__(self, store: Store, host: str, publish: Publish) -> None:
        """`host` is the same in all processes of one application, and differs from others'."""
        self.store, self._publish = store, publish
        self._stem = f"{HELD}{_digest(host)}:"
        self._index = f"{self._stem}failed-by-id"
        self._noted: set[str] = set()
        self._reaper, self._next_reaping = Reaper(), 0.0
        self._process = PerProcess(lambda: _Process(store, self._stem))

    @staticmethod
    def of(adapter: Adapter, host: str, publish: Publish) -> "Holding | None":
        """In the broker's own store, so that a later `store=` strands nothing. Without one, in the configured store."""
        with suppress(ConfigurationError):  # its driver is missing
            if store := factory.implied_by(adapter, None):
                return Holding(store, host, publish)
        store = settings().opened_store if settings().store else None
        return Holding(store, host, publish) if store else None

    def delay(self, envelope: Envelope) -> bool:
        """Keep it if it is not due yet, and return whether that was so."""
        if not envelope.run_at or envelope.run_at.timestamp() <= time.time():
            return False
        entry = f"{int(envelope.run_at.timestamp() * 1000) + 1:015d}{time.time_ns():016x}{os.urandom(3).hex()}"
        self._add("delayed", envelope.queue, entry, envelope.dumps().encode())
        return True

    def park(self, parked: Parked) -> None:
        entry = f"{time.time_ns():016x}{os.urandom(4).hex()}"
        with _as_a_broker():
            self.store.vet()
            self.store.add_entry(self._index, _digest(parked.id) + entry, parked.queue.encode())
        self._add("failed", parked.queue, entry, parked.dumps())

    @contextmanager
    def running(self, payload: str, queue: str) -> Iterator[None]:
        """Keep a copy of a job that its broker has forgotten. If this process dies, another sends that."""
        process = self._process.get()
        entry = process.name + os.urandom(6).hex()
        with suppress(StoreError, BrokerError), self.store.unsynced():  # the job runs all the same
            process.show_alive()
            if queue not in self._noted:
                self._note(queue)
            self.store.add_entry(self._list("running", queue), entry, payload.encode())
        # After any other error the outcome may not be stored, as when a second signal cuts that short.
        try:
            yield
        except JobFailed:
            process.finish(self._list("running", queue), entry)
            raise
        process.finish(self._list("running", queue), entry)

    def queues(self) -> list[str]:
        with _as_a_broker():
            self.store.vet()
            return list(dict.fromkeys(name.decode() for _, name in self._entries(f"{self._stem}queues")))

    def counts(self, queue: str) -> Counts:
        """Those that are due count as ready."""
        with _as_a_broker():
            held = [self.store.count_entries(self._list(state, queue)) for state in ("delayed", "running", "failed")]
            due = sum(1 for _ in self._due(queue))
        return Counts(due, held[0] - due, held[1], held[2])

    def sweep_parked(self, visit: Visit) -> None:
        newest = f"{time.time_ns():016x}"  # so that a job which is retried and fails again is not met twice
        for queue in self.queues():
            for entry, record in self._entries(self._list("failed", queue), until=newest):
                self._visit(queue, entry, record, visit)

    def parked_page(self, after: str, most: int) -> tuple[list[Parked], str]:
        (last, _, first), found = after.partition(" "), list[Parked]()
        for queue in sorted(queue for queue in self.queues() if queue >= first):
            with _as_a_broker():
                page = self.store.first_entries(self._list("failed", queue), most - len(found), last * (queue == first))
            found += [Parked.loads(record, queue) for _, record in page]
            if len(found) >= most:
                return found, f"{page[-1][0]} {queue}"
        return found, ""

    def browse(self, queue: str, *, delayed: bool) -> Iterator[Waiting]:
        with _as_a_broker():
            self.store.vet()
            name = self._list("delayed", queue)
            entries = self.store.entries(name, self._now(), page=_PAGE) if delayed else self._due(queue)
            yield from (Waiting(queue, payload, delayed) for _, payload in entries)

    def find_parked(self, id: str, visit: Visit) -> None:
        with _as_a_broker():
            self.store.vet()
            for found, queue in self.store.first_entries(self._index, _PAGE, start := _digest(id)):
                entry = found.removeprefix(start)
                if entry != found and (record := self.store.entry(self._list("failed", queue.decode()), entry)):
                    self._visit(queue.decode(), entry, record, visit)

    def _visit(self, queue: str, entry: str, record: bytes, visit: Visit) -> None:
        if visit(parked := Parked.loads(record, queue)):
            with _as_a_broker():
                self.store.remove_entry(self._list("failed", queue), entry)
                self.store.remove_entry(self._index, _digest(parked.id) + entry)

    def sweep_delayed(self, queues: Sequence[str], choose: Choose, move: Move) -> None:
        with _as_a_broker():
            lock = Lock(self.store, f"{self._stem}lock")
            while not lock.renew():
                time.sleep(0.05)
            try:
                for queue in queues:
                    for entry, payload in self._entries(self._list("delayed", queue)):
                        lock.check()
                        if envelope := choose(Waiting(queue, payload, delayed=entry > self._now())):
                            move([envelope])
                            self.store.remove_entry(self._list("delayed", queue), entry)
            finally:
                lock.release()

    def promote_due(self) -> None:
        """Publish the jobs that are due, and those whose process has died. One worker at a time does."""
        queues = self.queues()
        if time.monotonic() >= self._next_reaping:
            self._next_reaping = time.monotonic() + timings.reconnect
            self._reaper.reap(lambda overdue: self._recover(queues, overdue))
        if not any(next(self._due(queue, page=1), None) for queue in queues):
            return
        if (lock := Lock(self.store, f"{self._stem}lock")).renew():
            try:
                for queue in queues:
                    for entry, payload in self._due(queue):
                        lock.check()
                        self._send_on("delayed", queue, entry, payload)
            finally:
                lock.release()

    def _recover(self, queues: Sequence[str], overdue: Collection[str]) -> list[str]:
        """See `Reaper.reap`. A token is a process's name."""

        def running() -> list[tuple[str, str, bytes]]:
            return [(queue, *each) for queue in queues for each in self._entries(self._list("running", queue))]

        names = {entry[:_NAME] for _, entry, _ in running()}
        silent = [name for name in names if not self.store.read(self._stem + name)]
        if not (silent and (lock := Lock(self.store, f"{self._stem}lock")).renew()):
            return silent
        try:
            for queue, entry, payload in running():
                if entry[:_NAME] in silent and entry[:_NAME] in overdue:
                    self._send_on("running", queue, entry, payload)
        finally:
            lock.release()
        return [name for name in silent if name not in overdue]

    def _send_on(self, state: str, queue: str, entry: str, payload: bytes) -> None:
        try:
            envelope, crashed = Envelope.loads(payload), state == "running"
            self._publish(envelope.replace(crashes=envelope.crashes + crashed), crashed)
        except UnreadableMessage as error:
            self.park(Parked.unreadable(payload, queue, str(error)))
        self.store.remove_entry(self._list(state, queue), entry)

    def _add(self, state: str, queue: str, entry: str, data: bytes) -> None:
        with _as_a_broker():
            if queue not in self._noted:
                self._note(queue)
            self.store.add_entry(self._list(state, queue), entry, data)

    def _note(self, queue: str) -> None:
        if queue not in self.queues():
            self.store.add_entry(f"{self._stem}queues", os.urandom(8).hex(), queue.encode())
        self._noted.add(queue)

    def _due(self, queue: str, page: int = _PAGE) -> Iterator[tuple[str, bytes]]:
        return self._entries(self._list("delayed", queue), until=self._now(), page=page)

    def _entries(self, waitlist: str, until: str = "~", page: int = _PAGE) -> Iterator[tuple[str, bytes]]:
        with _as_a_broker():
            yield from self.store.entries(waitlist, until=until, page=page)

    def _now(self) -> str:
        return f"{int(time.time() * 1000):015d}~"

    def _list(self, state: str, queue: str) -> str:
        return f"{self._stem}{state}:{_digest(queue)}"


class _Process:
    """Its record in the store lasts a lease's length, and is renewed for as long as it lives."""

    def __init__(self, store: Store, stem: str) -> None:
        self.name = os.urandom(_NAME // 2).hex()
        self._store, self._key = store, stem + self.name
        self._renewed = -timings.lease
        self._finished: list[tuple[str, str]] = []
        self._lock = threading.Lock()
        Periodic("Renewing leases", self._keep_up, timings.renew).start()

    def show_alive(self) -> None:
        if time.monotonic() - self._renewed > 2 * timings.renew:
            self._keep_up()

    def finish(self, waitlist: str, entry: str) -> None:
        try:
            with self._store.unsynced():
                self._store.remove_entry(waitlist, entry)
        except StoreError:
            self._finished.append((waitlist, entry))

    def _keep_up(self) -> None:
        with self._lock, self._store.unsynced():
            self._store.change(self._key, lambda old: (b"alive", timings.lease, None))
            self._renewed = time.monotonic()
            while self._finished:
                self._store.remove_entry(*self._finished[0])
                del self._finished[0]


@contextmanager
def _as_a_broker() -> Iterator[None]:
    """Here the store is part of the broker, and its outage is the broker's."""
    try:
        yield
    except StoreError as error:
        raise BrokerError(str(error)) from error.__cause__


@lru_cache(1000)
def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]
