"""Taking messages under a lease, from brokers that have no acknowledgements of their own: Redis and SQLite.

There, the stock workers pop a message before they record it, or never record it, so a kill loses it; and they fetch
ahead, so a later urgent job waits. This consumer takes one message for each free thread, in one atomic step.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from functools import partial
from queue import Empty, Queue
from typing import Protocol, Self, runtime_checkable

from unijob._leases import Reaper
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.adapter import Answer, Worker
from unijob.errors import BrokerError
from unijob_engine.consumer import Consumer, Delivery

log = logging.getLogger("unijob")

_REQUEUE_EVERY = 0.1
_POLL_EVERY = 0.05
_LOOK_EVERY = 0.9  # while idle, for what rings no bell: an expired lease, or the job of an older producer
_HAND_OVER = 0.002


class LeaseStorage(Protocol):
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


@runtime_checkable
class Bell(Protocol):
    """A storage that tells an idle worker of new jobs, so that it need not poll."""

    def expects(self, queues: Sequence[str], seconds: float) -> bool:
        """Whether there will be something to fetch or to requeue within that time."""

    def wait_for_ring(self, queues: Sequence[str]) -> str | None:
        """Wait a few seconds for a send, and return its queue. One worker hears of each."""

    def ring(self, queue: str) -> None: ...


class LeaseConsumer(Consumer):
    """Use it as a context manager: meanwhile, threads renew its leases, requeue what is due and listen for sends."""

    def __init__(self, storage: LeaseStorage, worker: Worker) -> None:
        self._storage = storage
        super().__init__(worker)
        self._queues = list(worker.queues)
        self._free = threading.Semaphore(worker.concurrency)
        # Each is for a thread that has just become free. A SimpleQueue's timed `get` can wait for ever, when another
        # thread takes the item that woke it.
        self._fetched: Queue[Delivery | None] = Queue()
        self._waiting = threading.Lock()  # one thread waits and polls for all that are idle
        self._next_poll = self._next_look = 0.0
        self._bell = storage if isinstance(storage, Bell) else None
        self._quiet_from = 0.0 if self._bell else math.inf
        self._has_room = threading.Event()
        self._held: set[Delivery] = set()
        self._unfinished: deque[Delivery] = deque()  # done, but the broker has not heard so
        self._reaper = Reaper()
        # Two threads, since moving a great many due jobs must not let a lease run out.
        self._background = [
            Periodic("Renewing leases", self._keep_leases, timings.renew),
            Periodic("Moving due jobs", self._requeue_due, _REQUEUE_EVERY),
        ]

    def __enter__(self) -> Self:
        for periodic in self._background:
            periodic.start()
        self._listener = self._bell and Periodic("Listening for jobs", partial(self._listen, self._bell), 0).start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._listener:
            self._listener.stop(0)
        self._quiet_from = self._next_look = math.inf
        for periodic in self._background:
            periodic.stop()
        for delivery in list(self._held.difference(self._unfinished)):
            self.nack(delivery)
        for periodic in self._background:
            periodic.run_once()

    def execute(self, payload: str, delivery: Delivery) -> Answer:
        return self.worker.execute(payload, delivery.queue, crashes=delivery.crashes)

    def ack(self, delivery: Delivery) -> None:
        following = None
        try:
            following = self._ack_and_fetch(delivery)
        except Exception as error:
            log.warning("%s", error, exc_info=not isinstance(error, BrokerError))
            self._unfinished.append(delivery)
        if following:
            self._fetched.put(following)
        else:
            self._release()

    def nack(self, delivery: Delivery) -> None:
        self._held.discard(delivery)
        try:
            self._storage.expire(delivery)
        except BrokerError as error:  # its lease runs out by itself
            log.warning("%s", error)
        finally:
            self._release()

    def _release(self) -> None:
        self._free.release()
        self._has_room.set()

    def _message(self, delivery: Delivery) -> bytes:
        return self._storage.message(delivery)

    def _fetch(self, seconds: float) -> Delivery | None:
        if not self.worker.stopping.is_set() and self._fetched.qsize() and (delivery := self._next_fetched(0)):
            return delivery
        with self._waiting:
            deadline = time.monotonic() + seconds
            while not self.worker.stopping.is_set():
                delivery = None if self._fetched.qsize() else self._poll()
                if (delivery := delivery or self._next_fetched(_POLL_EVERY)) or time.monotonic() >= deadline:
                    return delivery
        if delivery := self._next_fetched(_POLL_EVERY):  # it also keeps callers from asking again at once
            self.nack(delivery)
        return None

    def _next_fetched(self, seconds: float) -> Delivery | None:
        try:
            return self._fetched.get(timeout=seconds)
        except Empty:
            return None

    def _poll(self) -> Delivery | None:
        now, delivery = time.monotonic(), None
        if self._next_poll <= now < self._quiet_from and self._free.acquire(blocking=False):
            self._next_poll = now + _POLL_EVERY
            try:
                delivery = self._ack_and_fetch(None)
            except BrokerError as error:
                log.warning("%s", error)
                self._next_poll = time.monotonic() + timings.reconnect
            finally:
                if not delivery:
                    self._release()
        return delivery

    def _listen(self, bell: Bell) -> None:
        """Only a worker with a free thread listens. One that has none left passes the word on."""
        self._has_room.clear()
        if len(self._held) >= self.worker.concurrency or self.worker.stopping.is_set():
            self._has_room.wait(1)
        elif queue := bell.wait_for_ring(self.worker.queues):
            self._next_poll = self._next_look = 0
            self._stay_alert(2 * _POLL_EVERY)
            self._fetched.put(None)
            time.sleep(_HAND_OVER)
            if len(self._held) >= self.worker.concurrency or self.worker.stopping.is_set():
                bell.ring(queue)

    def _stay_alert(self, seconds: float) -> None:
        self._quiet_from = max(self._quiet_from, time.monotonic() + seconds)

    def _ack_and_fetch(self, done: Delivery | None) -> Delivery | None:
        every, unpaused = self._queues, () if self.worker.stopping.is_set() else self.worker.unpaused()
        queues = every if len(unpaused) == len(every) else [queue for queue in every if queue in unpaused]
        delivery = self._storage.ack_and_fetch(done, queues) if done or queues else None
        self._held.discard(done)
        if delivery:
            self._held.add(delivery)
            after = every.index(delivery.queue) + 1
            self._queues, self._next_poll = every[after:] + every[:after], 0  # the others come first next time
        return delivery

    def _keep_leases(self) -> None:
        while self._unfinished:
            self._storage.ack_and_fetch(self._unfinished[0], [])
            self._held.discard(self._unfinished.popleft())
        if held := list(self._held):
            self._storage.renew(held)

    def _requeue_due(self) -> None:
        if own := [delivery.token for delivery in list(self._held)]:
            self._stay_alert(2 * _REQUEUE_EVERY)
        if self._bell and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_EVERY - _REQUEUE_EVERY / 2
            if self._bell.expects(self.worker.queues, _LOOK_EVERY):
                self._stay_alert(_LOOK_EVERY + 2 * _REQUEUE_EVERY)
        if time.monotonic() < self._quiet_from:
            self._reaper.reap(partial(self._storage.requeue_due, self.worker.queues), own)
