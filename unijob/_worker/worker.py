"""What an adapter's `work` is given."""

import logging
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Self

from unijob._adapter.base import Adapter
from unijob._execute.answer import Answer, NotSettled
from unijob._execute.execute import execute, park_unreadable
from unijob._middleware import Middleware, installed, why_not_ready
from unijob._worker.pool import STOPPING, Pool
from unijob._worker.slot import Slot
from unijob._worker.supervisor import Supervisor

log = logging.getLogger("unijob")

_LOOK_EVERY = 0.1


class Worker:
    """The core's side of `unijob worker`. The adapter calls it from up to `concurrency` threads."""

    def __init__(
        self,
        adapter: Adapter,
        pool: Pool,
        *,
        queues: Sequence[str],
        concurrency: int,
        stopping: threading.Event,
        verbose: bool,
    ) -> None:
        self.queues: Sequence[str] = tuple(queues)
        self.concurrency = concurrency
        self.stopping = stopping
        """Once set, take no new message, finish those in hand and return."""
        self.log_level = logging.INFO if verbose else logging.WARNING
        """For the backend's loggers. It is never DEBUG, where backends log whole messages."""
        self._adapter = adapter
        self._pool = pool
        self._pausing = [each for each in installed() if type(each).unpaused is not Middleware.unpaused]
        self._features_are_ready = False
        self._deliveries: set[object] = set()
        self._last_active = time.monotonic()

    def unpaused(self) -> Sequence[str]:
        """The queues to take messages from just now. It asks the store once a second at the most."""
        queues = self.queues
        for middleware in self._pausing:
            queues = middleware.unpaused(queues)
        return queues

    def deliver(self, payload: str | bytes, queue: str, *, crashes: int | None = None) -> None:
        """Wait for a job process, run one message in it, and see to whatever follows from that.

        Acknowledge the message if this returns or raises `JobFailed`. After any other error, give it back.
        `crashes` is how often a run of this message began and never ended, where the backend counts that.
        """
        self.execute(payload, queue, crashes=crashes).result()

    def execute(self, payload: str | bytes, queue: str, *, crashes: int | None = None) -> Answer:
        """It does what `deliver` does, and gives the answer as a value."""
        with Reservation(self) as reservation:
            return reservation.execute(payload, queue, crashes=crashes)

    def reserve(self) -> "Reservation | None":
        """Wait until a job could start at once, and hold its slot. It gives None when the worker is stopping.

        An adapter that calls this before it takes a message leaves that message to other workers meanwhile.
        """
        reservation = Reservation(self)
        return reservation if reservation._take_a_slot(self._pool.usual) else None

    def park_unreadable(self, message: bytes, queue: str, reason: str) -> None:
        """Keep a message that is not even in the backend's format. Acknowledge it if this returns."""
        answer = park_unreadable(self._adapter, message, queue, reason)
        if answer.unsettled:
            raise NotSettled(answer.unsettled)
        log.error("%s", answer.failure)
        self._last_active = time.monotonic()

    @property
    def lacks_a_slot(self) -> bool:
        """Whether a thread waits for a job process, as it does while one is being replaced."""
        return self._pool.usual.waiting > 0

    def why_features_wait(self) -> str | None:
        """Why the features let no job start yet. Once they do, that is for good."""
        if self._features_are_ready:
            return None
        reason = why_not_ready()
        self._features_are_ready = reason is None
        return reason

    def idle_since(self) -> float | None:
        """When the last delivery ended, by `time.monotonic`. It is None during one."""
        return None if self._deliveries else self._last_active

    def _holds(self) -> bool:
        return not self.stopping.is_set()


class Reservation:
    """One thread's hold on a slot in a job process. Use it as a context manager, which gives the slot back.

    The slot comes before the middleware, so nothing waits between the last check of a job and its start.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._pool = worker._pool
        self._supervisor = self._pool.usual
        self._slot: Slot | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def release(self) -> None:
        if self._slot:
            self._supervisor.release(self._slot)
            self._slot = None

    def renew(self) -> bool:
        """Whether its slot can start another job at once. If not, release it before taking another message."""
        if not self._slot or self._supervisor is not self._pool.usual or self._worker.stopping.is_set():
            return False
        return self._supervisor.keep(self._slot)

    def execute(self, payload: str | bytes, queue: str, *, crashes: int | None = None) -> Answer:
        """It does what `Worker.execute` does, in the reserved slot if that is right for this message."""
        worker = self._worker
        worker._deliveries.add(self)
        try:
            supervisor = self._pool.supervisor_for(payload, crashes or 0)
            if not self._has_a_slot_of(supervisor):
                if not self._take_a_slot(supervisor):
                    return Answer(unsettled=STOPPING)
                # Such an adapter chose this queue before the wait, and no middleware looks at its pauses.
                if worker._adapter.skips_paused_queues and queue not in worker.unpaused():
                    return Answer(unsettled=f"The queue {queue} has been paused, so this job goes back.")
            assert self._slot
            return execute(
                worker._adapter,
                payload,
                queue,
                partial(self._pool.run, supervisor, self._slot),
                crashes=crashes or 0,
                # Where the backend counts no crashes, the store has to remember that a job has begun.
                redelivered=False if crashes is None else None,
                hold=worker._holds,
            )
        finally:
            worker._last_active = time.monotonic()
            worker._deliveries.discard(self)

    def _has_a_slot_of(self, supervisor: Supervisor) -> bool:
        if not self._slot or supervisor is not self._supervisor:
            return False
        return supervisor.keep(self._slot) and self._slot.seems_alive

    def _take_a_slot(self, supervisor: Supervisor) -> bool:
        """Give up the slot in hand, and wait for one of that supervisor's. Returns False if the worker stops first."""
        self.release()
        while self._worker.why_features_wait():
            if self._worker.stopping.wait(_LOOK_EVERY):
                return False
        self._supervisor = supervisor
        self._slot = supervisor.acquire()
        return self._slot is not None
