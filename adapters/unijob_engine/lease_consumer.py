"""Taking messages under a lease, from brokers that have no acknowledgements of their own: Redis and SQLite.

There, the stock workers pop a message before they record it, or never record it, so a kill loses it; and they fetch
ahead, so a later urgent job waits. This consumer takes one message for each free thread, in one atomic step.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, Queue
from typing import Protocol, Self

from unijob._timings import timings
from unijob.adapter import Worker
from unijob.errors import BrokerError
from unijob_engine.consumer import Consumer, Delivery
from unijob_engine.leases import Reaper

log = logging.getLogger("unijob")

_TEND_EVERY = 0.1
_POLL_EVERY = 0.05


class Store(Protocol):
    def ack_and_fetch(self, done: Delivery | None, queues: Sequence[str]) -> Delivery | None:
        """Delete a finished message, and in the same step lease the most urgent of the first queue that has one."""

    def message(self, delivery: Delivery) -> bytes:
        """All that is stored of it."""

    def renew(self, deliveries: Sequence[Delivery]) -> None: ...

    def expire(self, delivery: Delivery) -> None:
        """End the lease now, so that the next `requeue_due` returns the message."""

    def requeue_due(self, queues: Sequence[str], overdue: Collection[str]) -> Collection[str]:
        """Move due messages to the back of their queues. Those that were given back, or are `overdue`, go to the front.

        Returns the tokens of the other expired leases, which it must have seen in a write.
        """


class LeaseConsumer(Consumer):
    """Use it as a context manager: meanwhile, a thread renews its leases and tends its queues."""

    def __init__(self, store: Store, worker: Worker) -> None:
        self._store = store
        super().__init__(worker)
        self._queues = list(worker.queues)
        self._free = threading.Semaphore(worker.concurrency)
        # Each is for a thread that has just become free. A SimpleQueue's timed `get` can wait for ever, when another
        # thread takes the item that woke it.
        self._claimed: Queue[Delivery] = Queue()
        self._next_poll = 0.0  # one thread polls for all that are idle
        self._held: set[Delivery] = set()
        self._unfinished: deque[Delivery] = deque()  # done, but the broker has not heard so
        self._closed = threading.Event()
        self._reaper = Reaper()
        # Two threads, since moving a great many due jobs must not let a lease run out.
        self._threads = [
            threading.Thread(target=self._repeat, args=chore, name="unijob-consumer", daemon=True)
            for chore in [(self._keep_leases, timings.renew), (self._tend, _TEND_EVERY)]
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()
        for delivery in list(self._held.difference(self._unfinished)):
            self.release(delivery, settled=False)
        self._attempt(self._keep_leases)
        self._attempt(self._tend)

    def deliver(self, payload: str, delivery: Delivery) -> None:
        self.worker.deliver(payload, delivery.queue, crashes=delivery.crashes)

    def release(self, delivery: Delivery, *, settled: bool) -> None:
        following = None
        if not settled:
            self._held.discard(delivery)
            self._attempt(lambda: self._store.expire(delivery))
        else:
            try:
                following = self._ack_and_fetch(delivery)
            except Exception as error:
                log.warning("%s", error, exc_info=not isinstance(error, BrokerError))
                self._unfinished.append(delivery)
        if following:
            self._claimed.put(following)
        else:
            self._free.release()

    def _message(self, delivery: Delivery) -> bytes:
        return self._store.message(delivery)

    def _claim(self, deadline: float) -> Delivery | None:
        while not self.worker.stopping.is_set():
            if self._claimed.empty() and (delivery := self._poll()):
                return delivery
            try:
                return self._claimed.get(timeout=_POLL_EVERY)
            except Empty:
                if time.monotonic() >= deadline:
                    return None
        with suppress(Empty):  # it also keeps callers from asking again at once
            self.release(self._claimed.get(timeout=_POLL_EVERY), settled=False)
        return None

    def _poll(self) -> Delivery | None:
        now, delivery = time.monotonic(), None
        if now >= self._next_poll and self._free.acquire(blocking=False):
            self._next_poll = now + _POLL_EVERY
            try:
                delivery = self._ack_and_fetch(None)
            except BrokerError as error:
                log.warning("%s", error)
                self._next_poll = time.monotonic() + timings.reconnect
            finally:
                if not delivery:
                    self._free.release()
        return delivery

    def _ack_and_fetch(self, done: Delivery | None) -> Delivery | None:
        queues = [] if self.worker.stopping.is_set() else self._queues
        delivery = self._store.ack_and_fetch(done, queues)
        self._held.discard(done)
        if delivery:
            self._held.add(delivery)
            after = queues.index(delivery.queue) + 1
            self._queues, self._next_poll = queues[after:] + queues[:after], 0  # the others come first next time
        return delivery

    def _keep_leases(self) -> None:
        while self._unfinished:
            self._store.ack_and_fetch(self._unfinished[0], [])
            self._held.discard(self._unfinished.popleft())
        if held := list(self._held):
            self._store.renew(held)

    def _tend(self) -> None:
        self._reaper.reap(
            partial(self._store.requeue_due, self.worker.queues), [delivery.token for delivery in list(self._held)]
        )

    def _repeat(self, chore: Callable[[], None], seconds: float) -> None:
        while not self._closed.wait(seconds if self._attempt(chore) else timings.reconnect):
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
