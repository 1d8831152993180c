"""Keeping a host's delayed, running and parked jobs in the store, where its broker has no safe place for them."""

import logging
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
from unijob._serialization.parked import Failure, Parked
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import BrokerError, ConfigurationError, SendRefused, StoreError, UnreadableMessage
from unijob.store import factory
from unijob.store.base import HELD, Store
from unijob.store.lock import Lock
from unijob.store.presence import NAME_LENGTH, RollCall

log = logging.getLogger("unijob")

_PAGE = 50
_LOCK_RETRY = 0.05
_SHORT_WAIT = 60.0
_LONGEST_BACKOFF = 300.0

Publish = Callable[[Envelope, bool], None]
"""Puts a job that is due on its queue; at the front, if it can and is told to."""


class Holding:
    """Each queue has an ordered map for each state. An entry starts with its due time, process or time of failure."""

    def __init__(self, store: Store, host: str, publish: Publish, queues: Sequence[str] = ()) -> None:
        """`host` is the same in all processes of one application, and differs from other applications'.

        `queues` are those that every process of the host knows. Any other is noted in the store with each job.
        """
        self.store = store
        self._publish = publish
        self._known_queues = queues
        self._noted: set[str] = set()
        self._stem = f"{HELD}{_digest(host)}:"
        self._index = f"{self._stem}failed-by-id"
        self._reaper = Reaper()
        self._roll_call = RollCall(store.presence)
        self._next_reaping = 0.0
        self._process = PerProcess(lambda: _Process(store, self._stem))
        self._to_remove: list[tuple[str, str]] = []
        """The maps and entries of jobs that have been sent on, and that the store has yet to forget."""

    @staticmethod
    def of(adapter: Adapter, host: str, publish: Publish, queues: Sequence[str] = ()) -> "Holding | None":
        """Use the broker's own store, so that a later `store=` strands nothing, or else the configured one."""
        store = None
        with suppress(ConfigurationError):  # its driver is missing
            store = factory.implied_by(adapter, None)
        if store is None and settings().store:
            store = settings().opened_store
        return Holding(store, host, publish, queues) if store else None

    def delay(self, envelope: Envelope) -> bool:
        """Keep the job if it is not due yet, and return whether that was so."""
        if not envelope.run_at or envelope.run_at.timestamp() <= time.time():
            return False
        self._keep_until(envelope.run_at.timestamp(), envelope)
        return True

    def resend(self, envelope: Envelope, *, front: bool = False) -> None:
        """Keep or publish a job that was accepted earlier.

        While the store is down, a job with a short wait goes round through the broker, and a worker that gets it early
        sends it on again. Waiting for the store would keep the worker from the host's own tasks.
        """
        try:
            if self.delay(envelope):
                return
        except BrokerError:
            if envelope.due_at.timestamp() - time.time() > _SHORT_WAIT:
                raise
            time.sleep(timings.reconnect)
        self._publish(envelope, front)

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
        name = self._map("running", queue)
        entry = process.name + os.urandom(6).hex()
        with suppress(StoreError), self.store.unsynced():  # the job runs all the same
            self.store.vet()
            process.show_alive()
            self._note(queue)
            self.store.add_entry(name, entry, payload.encode())
        # After any other error the outcome may not be stored, as when a second signal cuts that short.
        try:
            yield
        except JobFailed:
            process.finish(name, entry)
            raise
        process.finish(name, entry)

    def queues(self) -> list[str]:
        with _as_a_broker():
            self.store.vet()
        noted = [name.decode() for _, name in self._entries(f"{self._stem}queues")]
        return list(dict.fromkeys([*self._known_queues, *noted]))

    def counts(self, queue: str) -> Counts:
        """The delayed jobs that are due count as ready."""
        with _as_a_broker():
            delayed = self.store.count_entries(self._map("delayed", queue))
            running = self.store.count_entries(self._map("running", queue))
            failed = self.store.count_entries(self._map("failed", queue))
        due = sum(1 for _ in self._due(queue))
        return Counts(due, delayed - due, running, failed)

    def sweep_parked(self, visit: Visit) -> None:
        newest = f"{time.time_ns():016x}"  # so that a job which is retried and fails again is not met twice
        for queue in self.queues():
            for entry, record in self._entries(self._map("failed", queue), until=newest):
                self._visit(queue, entry, record, visit)

    def parked_page(self, after: str, most: int) -> tuple[list[Parked], str]:
        """A place among the parked jobs is an entry, a space and that entry's queue."""
        last_entry, _, last_queue = after.partition(" ")
        found: list[Parked] = []
        for queue in sorted(queue for queue in self.queues() if queue >= last_queue):
            start = last_entry if queue == last_queue else ""
            with _as_a_broker():
                page = self.store.first_entries(self._map("failed", queue), most - len(found), start)
            found += [Parked.loads(record, queue) for _, record in page]
            if len(found) >= most:
                return found, f"{page[-1][0]} {queue}"
        return found, ""

    def browse(self, queue: str, *, delayed: bool) -> Iterator[Waiting]:
        with _as_a_broker():
            self.store.vet()
            if delayed:
                entries = self.store.entries(self._map("delayed", queue), _after_all_due(), page=_PAGE)
            else:
                entries = self._due(queue)
            for _, payload in entries:
                yield Waiting(queue, payload, delayed)

    def find_parked(self, id: str, visit: Visit) -> None:
        start = _digest(id)
        with _as_a_broker():
            self.store.vet()
            for indexed, queue in self.store.first_entries(self._index, _PAGE, start):
                if not indexed.startswith(start):
                    break
                entry = indexed.removeprefix(start)
                record = self.store.entry(self._map("failed", queue.decode()), entry)
                if record:
                    self._visit(queue.decode(), entry, record, visit)

    def _visit(self, queue: str, entry: str, record: bytes, visit: Visit) -> None:
        parked = Parked.loads(record, queue)
        if visit(parked):
            with _as_a_broker():
                self.store.remove_entry(self._map("failed", queue), entry)
                self.store.remove_entry(self._index, _digest(parked.id) + entry)

    def sweep_delayed(self, queues: Sequence[str], choose: Choose, move: Move) -> None:
        with _as_a_broker():
            lock = self._lock()
            while not lock.renew():
                time.sleep(_LOCK_RETRY)
            try:
                for queue in queues:
                    for entry, payload in self._entries(self._map("delayed", queue)):
                        lock.check()
                        envelope = choose(Waiting(queue, payload, delayed=entry > _after_all_due()))
                        if envelope:
                            move([envelope])
                            self.store.remove_entry(self._map("delayed", queue), entry)
            finally:
                lock.release()

    def promote_due(self) -> None:
        """Publish the jobs that are due, and those whose process has died. One worker at a time does."""
        self._remove_what_was_sent()
        queues = self.queues()
        if time.monotonic() >= self._next_reaping:
            self._next_reaping = time.monotonic() + timings.reconnect
            self._reaper.reap(lambda overdue: self._recover(queues, overdue))
        queues = [queue for queue in queues if next(self._due(queue, page=1), None)]
        lock = self._lock()
        if not (queues and lock.renew()):
            return
        outage = None
        try:
            for queue in queues:
                try:
                    for entry, payload in self._due(queue):
                        lock.check()
                        self._send_on("delayed", queue, entry, payload)
                except BrokerError as error:  # it may concern only this queue
                    outage = error
        finally:
            lock.release()
        if outage:
            raise outage

    def _recover(self, queues: Sequence[str], overdue: Collection[str]) -> list[str]:
        """See `Reaper.reap`. A token is a process's name."""
        names = {entry[:NAME_LENGTH] for _, entry, _ in self._running(queues)}
        absent = self._roll_call.absent([name for name in names if not self.store.read(self._stem + name)])
        dead = [name for name in absent if name in overdue]
        lock = self._lock()
        if not (dead and lock.renew()):
            return absent
        try:
            for queue, entry, payload in self._running(queues):  # read again, now that nobody else takes them
                if entry[:NAME_LENGTH] in dead:
                    self._send_on("running", queue, entry, payload)
        finally:
            lock.release()
        return [name for name in absent if name not in dead]

    def _send_on(self, state: str, queue: str, entry: str, payload: bytes) -> None:
        """Publish a held job, or give it another place, so that it never stands in the way of those behind it.

        Raises BrokerError if the broker did not answer.
        """
        try:
            envelope = Envelope.loads(payload)
        except UnreadableMessage as error:
            self.park(Parked.unreadable(payload, queue, str(error)))
            self._remove(state, queue, entry)
            return
        crashed = state == "running"
        if crashed:
            envelope = envelope.replace(crashes=envelope.crashes + 1)
        try:
            self._publish(envelope, crashed)
        except Exception as error:
            if isinstance(error, BrokerError) and not isinstance(error, SendRefused):
                # An adapter may not know a refusal from an outage, so the next try begins with another job.
                self._keep_until(time.time(), envelope)
                self._remove(state, queue, entry)
                raise
            self._after_refusal(envelope, error)
        self._remove(state, queue, entry)

    def _after_refusal(self, envelope: Envelope, error: Exception) -> None:
        if isinstance(error, SendRefused) and error.for_good:
            self.park(settings().keys.park(envelope, Failure.of(error.with_traceback(None))))
            log.error("%s[%s] is parked, since its broker will never take it. %s", envelope.job, envelope.id, error)
            return
        # It waits for as long as it is late, which doubles the wait with each refusal.
        late = time.time() - envelope.due_at.timestamp()
        wait = min(max(late, timings.reconnect), _LONGEST_BACKOFF)
        self._keep_until(time.time() + wait, envelope)
        log.warning("%s[%s] was refused, and is sent again in %.0f s. %s", envelope.job, envelope.id, wait, error)

    def _remove(self, state: str, queue: str, entry: str) -> None:
        self._to_remove.append((self._map(state, queue), entry))
        self._remove_what_was_sent()

    def _remove_what_was_sent(self) -> None:
        """If the store fails here, this comes first in the next round, so that the job is not sent twice."""
        while self._to_remove:
            self.store.remove_entry(*self._to_remove[0])
            del self._to_remove[0]

    def _keep_until(self, due: float, envelope: Envelope) -> None:
        entry = f"{int(due * 1000) + 1:015d}{time.time_ns():016x}{os.urandom(3).hex()}"
        self._add("delayed", envelope.queue, entry, envelope.dumps().encode())

    def _add(self, state: str, queue: str, entry: str, data: bytes) -> None:
        with _as_a_broker():
            self.store.vet()
            self._note(queue)
            self.store.add_entry(self._map(state, queue), entry, data)

    def _note(self, queue: str) -> None:
        """List the queue for the workers. That is done anew for each job, since the store may have come back empty."""
        if queue in self._noted:
            return
        self.store.add_entries(f"{self._stem}queues", {_digest(queue): queue.encode()})
        if queue in self._known_queues:
            self._noted.add(queue)

    def _running(self, queues: Sequence[str]) -> Iterator[tuple[str, str, bytes]]:
        for queue in queues:
            for entry, payload in self._entries(self._map("running", queue)):
                yield queue, entry, payload

    def _due(self, queue: str, page: int = _PAGE) -> Iterator[tuple[str, bytes]]:
        return self._entries(self._map("delayed", queue), until=_after_all_due(), page=page)

    def _entries(self, name: str, until: str = "~", page: int = _PAGE) -> Iterator[tuple[str, bytes]]:
        with _as_a_broker():
            yield from self.store.entries(name, until=until, page=page)

    def _lock(self) -> Lock:
        return Lock(self.store, f"{self._stem}lock")

    def _map(self, state: str, queue: str) -> str:
        return f"{self._stem}{state}:{_digest(queue)}"


class _Process:
    """A process that runs jobs. Its record in the store lasts a lease's length, and is renewed while it lives."""

    def __init__(self, store: Store, stem: str) -> None:
        self.name = store.presence.show()
        self._store = store
        self._key = stem + self.name
        self._renewed = -timings.lease
        self._finished: list[tuple[str, str]] = []
        self._lock = threading.Lock()
        Periodic("Renewing leases", self._keep_up, timings.renew).start()

    def show_alive(self) -> None:
        if time.monotonic() - self._renewed > 2 * timings.renew:
            self._keep_up()

    def finish(self, name: str, entry: str) -> None:
        """Remove a job's copy. If the store is down, the next renewal does."""
        try:
            with self._store.unsynced():
                self._store.remove_entry(name, entry)
        except StoreError:
            self._finished.append((name, entry))

    def _keep_up(self) -> None:
        with self._lock, self._store.unsynced():
            self._store.change(self._key, lambda old: (b"alive", timings.lease, None))
            self._renewed = time.monotonic()
            self._store.presence.show()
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


def _after_all_due() -> str:
    """Return a text that sorts after the entry of every job that is due, and before all others."""
    return f"{int(time.time() * 1000):015d}~"


@lru_cache(1000)
def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]
