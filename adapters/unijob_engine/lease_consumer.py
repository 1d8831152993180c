"""Taking messages under a lease, from brokers that have no acknowledgements of their own: Redis and SQLite.

There, the stock workers pop a message before they record it, or never record it, so a kill loses it; and they fetch
ahead, so a later urgent job waits. This consumer takes one message for each free slot, in one atomic step.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from functools import partial
from typing import Protocol, Self, runtime_checkable

from unijob._leases import Reaper
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.adapter import Worker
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
        """Everything that the broker stores of a delivery."""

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
    """While it is entered, threads renew its leases, requeue what is due and listen for sends."""

    def __init__(self, storage: LeaseStorage, worker: Worker) -> None:
        super().__init__(worker)
        self._storage = storage
        self._bell = storage if isinstance(storage, Bell) else None
        self._turns = _Turns()
        self._held: set[Delivery] = set()
        self._unacknowledged: deque[Delivery] = deque()  # done, but the broker has not heard so
        self._reaper = Reaper()

        self._has_room = threading.Event()  # set while a thread waits with a slot
        self._rung = threading.Event()
        # These times are by `time.monotonic`. With a bell, an idle worker polls only while it has reason to be alert.
        self._next_poll = 0.0
        self._next_look = 0.0
        self._alert_until = 0.0 if self._bell else math.inf

        # Two threads, since moving a great many due jobs must not let a lease run out.
        self._background = [
            Periodic("Renewing leases", self._keep_leases, timings.renew),
            Periodic("Moving due jobs", self._requeue_due, _REQUEUE_EVERY),
        ]
        self._listener: Periodic | None = None

    def __enter__(self) -> Self:
        for periodic in self._background:
            periodic.start()
        if self._bell:
            self._listener = Periodic("Listening for jobs", partial(self._listen, self._bell), 0).start()
        self._stay_alert(2 * _POLL_EVERY)  # jobs may be waiting already
        return self

    def __exit__(self, *error: object) -> None:
        if self._listener:
            self._listener.stop(0)
        for periodic in self._background:
            periodic.stop()
        # One last round sends the acknowledgements that failed, and requeues what was given back.
        self._alert_until = self._next_look = math.inf
        for periodic in self._background:
            periodic.run_once()

    def take(self, seconds: float) -> Delivery | None:
        deadline = time.monotonic() + seconds
        while not self.worker.stopping.is_set():
            self._rung.clear()
            if delivery := self._poll():
                self._has_room.clear()
                return delivery
            self._has_room.set()
            self._rung.wait(_POLL_EVERY)
            if time.monotonic() >= deadline and not self._rung.is_set():
                break
        self._has_room.clear()
        return None

    def ack(self, delivery: Delivery, *, fetch: bool) -> Delivery | None:
        try:
            return self._ack_and_fetch(delivery, self._turns.order(self.worker.unpaused()) if fetch else ())
        except Exception as error:
            log.warning("%s", error, exc_info=not isinstance(error, BrokerError))
            self._unacknowledged.append(delivery)
            return None

    def nack(self, delivery: Delivery) -> None:
        self._held.discard(delivery)
        try:
            self._storage.expire(delivery)
        except BrokerError as error:  # its lease runs out by itself
            log.warning("%s", error)

    def whole_message(self, delivery: Delivery) -> bytes:
        return self._storage.message(delivery)

    def _poll(self) -> Delivery | None:
        now = time.monotonic()
        if not self._next_poll <= now < self._alert_until:
            return None
        self._next_poll = now + _POLL_EVERY
        queues = self._turns.order(self.worker.unpaused())
        try:
            return self._ack_and_fetch(None, queues) if queues else None
        except BrokerError as error:
            log.warning("%s", error)
            self._next_poll = time.monotonic() + timings.reconnect
            return None

    def _ack_and_fetch(self, done: Delivery | None, queues: Sequence[str]) -> Delivery | None:
        delivery = self._storage.ack_and_fetch(done, queues)
        self._held.discard(done)
        if delivery:
            self._held.add(delivery)
            self._turns.served(delivery.queue)
            self._next_poll = 0  # there may be more, for the threads that are idle
        return delivery

    def _listen(self, bell: Bell) -> None:
        """Only a worker with a free slot listens. One that has none left passes the word on."""
        if not self._has_room.wait(1):
            return
        if queue := bell.wait_for_ring(self.worker.queues):
            self._next_poll = self._next_look = 0
            self._stay_alert(2 * _POLL_EVERY)
            self._rung.set()
            time.sleep(_HAND_OVER)
            if not self._has_room.is_set():
                bell.ring(queue)

    def _stay_alert(self, seconds: float) -> None:
        self._alert_until = max(self._alert_until, time.monotonic() + seconds)

    def _keep_leases(self) -> None:
        while self._unacknowledged:
            self._storage.ack_and_fetch(self._unacknowledged[0], [])
            self._held.discard(self._unacknowledged.popleft())
        if held := list(self._held):
            self._storage.renew(held)

    def _requeue_due(self) -> None:
        own = [delivery.token for delivery in list(self._held)]
        if own:
            self._stay_alert(2 * _REQUEUE_EVERY)
        if self._bell and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_EVERY - _REQUEUE_EVERY / 2
            if self._bell.expects(self.worker.queues, _LOOK_EVERY):
                self._stay_alert(_LOOK_EVERY + 2 * _REQUEUE_EVERY)
        if time.monotonic() < self._alert_until:
            self._reaper.reap(partial(self._storage.requeue_due, self.worker.queues), own)


class _Turns:
    """The order in which the queues are looked at. The one that was served last goes to the end."""

    def __init__(self) -> None:
        self._served: str | None = None
        # The unpaused queues, and each one's place among them. They are one value, since any thread may replace it.
        self._known: tuple[Sequence[str], dict[str, int]] = ((), {})

    def served(self, queue: str) -> None:
        self._served = queue

    def order(self, unpaused: Sequence[str]) -> Sequence[str]:
        if len(unpaused) < 2 or self._served is None:
            return unpaused
        known, places = self._known
        if unpaused is not known:
            places = {queue: place for place, queue in enumerate(unpaused)}
            self._known = unpaused, places
        after = places.get(self._served, -1) + 1
        return [*unpaused[after:], *unpaused[:after]]
