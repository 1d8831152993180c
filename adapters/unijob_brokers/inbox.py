"""Taking messages under a lease, from brokers that have no acknowledgements of their own: Redis and SQLite.

There, the stock workers pop a message before they record it, or never record it, so a kill loses it; and they fetch
ahead, so a later urgent job waits. An inbox claims one message for each free thread, in one atomic step.
"""

import hashlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self, TypeVar

from unijob.adapter import NotSettled, Worker
from unijob.errors import BrokerError
from unijob_brokers.ticket import Ticket, foreign

log = logging.getLogger("unijob")

T = TypeVar("T")

LEASE = 15.0
"""Seconds after its last renewal at which a claimed message goes back to its queue."""

RENEW_EVERY = 2.0
_TEND_EVERY = 0.1
_POLL_EVERY = 0.05
_RETRY_EVERY = 1.0
_TRUCE = 3.0  # after an outage, live workers get time to renew the leases that ran out in it


@dataclass(frozen=True, eq=False, repr=False)
class Claim:
    queue: str
    priority: int
    token: str
    item: bytes
    """What stood in the backend's queue: the message, or its id."""
    crashes: int
    """How often a lease on it has run out."""


def digest(item: bytes) -> str:
    """The name under which an item's crashes are counted."""
    return hashlib.sha1(item, usedforsecurity=False).hexdigest()


class Store(Protocol):
    def claim(self, queues: Sequence[str]) -> Claim | None:
        """Lease the most urgent message of the first queue that has one."""

    def message(self, claim: Claim) -> bytes:
        """All that is stored of it."""

    def renew(self, claims: Sequence[Claim]) -> None: ...

    def finish(self, claim: Claim) -> None:
        """Delete the message."""

    def expire(self, claim: Claim) -> None:
        """End the lease now, so that the next `tend` returns the message."""

    def tend(self, queues: Sequence[str]) -> None:
        """Put messages whose lease has ended at the front of their queues, and due ones at the back."""


class Inbox:
    """Use it as a context manager: meanwhile, a thread renews its leases and tends its queues."""

    def __init__(self, store: Store, worker: Worker) -> None:
        self._store = store
        self._worker = worker
        self._queues = deque(worker.queues)
        self._free = threading.Semaphore(worker.concurrency)
        self._polling = threading.Lock()  # one thread polls for all that are idle
        self._held: set[Claim] = set()
        self._unfinished: deque[Claim] = deque()  # done, but the broker has not heard so
        self._closed = threading.Event()
        self._in_truce = False
        # Two threads, since moving a great many due jobs must not let a lease run out.
        self._threads = [
            threading.Thread(target=self._repeat, args=chore, name="unijob-inbox", daemon=True)
            for chore in [(self._keep_leases, RENEW_EVERY), (self._tend, _TEND_EVERY)]
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()
        for claim in list(self._held.difference(self._unfinished)):
            self.release(claim, settled=False)
        self._attempt(self._keep_leases)
        self._attempt(self._tend)

    def take(self, read: Callable[[Claim], T | None], seconds: float = 1.0) -> T | None:
        """Wait for a message and a free thread. Whoever gets one must `release` its claim.

        `read` turns a claim into the backend's message, or None if that is gone. One that it rejects is parked.
        """
        deadline = time.monotonic() + seconds
        while claim := self._claim(deadline):
            try:
                message = self._read(claim, read)
            except (BrokerError, NotSettled) as error:
                log.warning("%s", error)
                self.release(claim, settled=False)
                return None
            if message is not None:
                return message
            self.release(claim, settled=True)
        return None

    def ticket(self, payload: str, claim: Claim) -> Ticket:
        return Ticket(partial(self._worker.deliver, payload, claim.queue, crashes=claim.crashes), claim)

    def release(self, claim: Claim, *, settled: bool) -> None:
        """Acknowledge a message, or give it back."""
        if settled and not self._attempt(lambda: self._store.finish(claim)):
            self._unfinished.append(claim)
        else:
            self._held.discard(claim)
        if not settled:
            self._attempt(lambda: self._store.expire(claim))
        self._free.release()

    def _read(self, claim: Claim, read: Callable[[Claim], T | None]) -> T | None:
        try:
            return read(claim)
        except BrokerError:
            raise
        except Exception as error:
            self._worker.park_unreadable(self._store.message(claim), claim.queue, foreign(error))
            return None

    def _claim(self, deadline: float) -> Claim | None:
        stopping, claim = self._worker.stopping, None
        if not self._free.acquire(timeout=max(deadline - time.monotonic(), 0)):
            return None
        with self._polling:
            while not stopping.is_set():
                try:
                    claim = self._store.claim(self._queues)
                except BrokerError as error:
                    log.warning("%s", error)
                    stopping.wait(_RETRY_EVERY)
                if claim:
                    self._held.add(claim)
                    self._queues.rotate(-1 - self._queues.index(claim.queue))  # the others come first next time
                    return claim
                stopping.wait(_POLL_EVERY)
                if time.monotonic() >= deadline:
                    break
        self._free.release()
        if stopping.is_set():
            time.sleep(_POLL_EVERY)  # callers ask again at once
        return None

    def _keep_leases(self) -> None:
        while self._unfinished:
            self._store.finish(self._unfinished[0])
            self._held.discard(self._unfinished.popleft())
        if held := list(self._held):
            self._store.renew(held)

    def _tend(self) -> None:
        try:
            if self._in_truce:
                self._store.renew([])  # only to learn that the broker is back
                self._closed.wait(_TRUCE)
                self._in_truce = False
            self._store.tend(self._worker.queues)
        except BrokerError:
            self._in_truce = True
            raise

    def _repeat(self, chore: Callable[[], None], seconds: float) -> None:
        while not self._closed.wait(seconds if self._attempt(chore) else _RETRY_EVERY):
            pass

    def _attempt(self, chore: Callable[[], None]) -> bool:
        try:
            chore()
        except BrokerError as error:
            log.warning("%s", error)
        except Exception:
            log.exception("Tending the queues failed.")
        else:
            return True
        return False
