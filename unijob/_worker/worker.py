"""What an adapter's `work` is given."""

import logging
import threading
import time
from collections.abc import Sequence

from unijob._adapter.base import Adapter
from unijob._execute.answer import Answer, NotSettled
from unijob._execute.execute import Runner, execute, park_unreadable
from unijob._middleware import Middleware, installed

log = logging.getLogger("unijob")


class Worker:
    """The core's side of `unijob worker`. The backend's worker calls it from `concurrency` threads."""

    def __init__(
        self,
        adapter: Adapter,
        runner: Runner,
        *,
        queues: Sequence[str],
        concurrency: int,
        stopping: threading.Event,
        verbose: bool,
    ) -> None:
        self.queues = queues
        self.concurrency = concurrency
        self.stopping = stopping
        """Once set, take no new message, finish those in hand and return."""
        self.log_level = logging.INFO if verbose else logging.WARNING
        """For the backend's loggers. It is never DEBUG, where backends log whole messages."""
        self._adapter = adapter
        self._runner = runner
        self._pausing = [each for each in installed() if type(each).unpaused is not Middleware.unpaused]
        self._lock = threading.Lock()
        self._active = 0
        self._last_active = time.monotonic()

    def unpaused(self) -> Sequence[str]:
        """The queues to take messages from just now. It asks the store once a second at the most."""
        queues = self.queues
        for middleware in self._pausing:
            queues = middleware.unpaused(queues)
        return queues

    def deliver(self, payload: str | bytes, queue: str, *, crashes: int = 0) -> None:
        """Run one message in a job process, and see to whatever follows from it.

        Acknowledge the message if this returns or raises `JobFailed`. After any other error, give it back.
        `crashes` is how often a run of this message began and never ended, where the backend counts that.
        """
        self.execute(payload, queue, crashes=crashes).result()

    def execute(self, payload: str | bytes, queue: str, *, crashes: int = 0) -> Answer:
        """`deliver`, with the answer as a value."""
        self._count(+1)
        try:
            return execute(self._adapter, payload, queue, self._runner, crashes=crashes, hold=self._holds)
        finally:
            self._count(-1)

    def park_unreadable(self, message: bytes, queue: str, reason: str) -> None:
        """Keep a message that is not even in the backend's format. Acknowledge it if this returns."""
        answer = park_unreadable(self._adapter, message, queue, reason)
        if answer.unsettled:
            raise NotSettled(answer.unsettled)
        log.error("%s", answer.failure)
        self._count(0)

    def idle_since(self) -> float | None:
        """When the last delivery ended, by `time.monotonic`; None during one."""
        with self._lock:
            return None if self._active else self._last_active

    def _holds(self) -> bool:
        return not self.stopping.is_set()

    def _count(self, change: int) -> None:
        with self._lock:
            self._active += change
            self._last_active = time.monotonic()
