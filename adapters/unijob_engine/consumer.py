"""Where a backend's worker gets its messages: one for each free thread, and none ahead."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from unijob.adapter import JobFailed, NotSettled, Worker
from unijob.errors import BrokerError

log = logging.getLogger("unijob")

T = TypeVar("T")


@dataclass(slots=True, eq=False, repr=False)
class Delivery:
    queue: str
    priority: int
    token: Any
    """What the broker knows it by."""
    item: bytes
    """What stood in the backend's queue: the message, or its id."""
    crashes: int
    """How often a run of it began and never ended."""


class Consumer(ABC):
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.losses = 0
        """How often it has lost a connection that it needs."""

    @abstractmethod
    def release(self, delivery: Delivery, *, settled: bool) -> None:
        """Acknowledge a message, or give it back."""

    @abstractmethod
    def _claim(self, deadline: float) -> Delivery | None: ...

    @abstractmethod
    def deliver(self, payload: str, delivery: Delivery) -> None:
        """As `Worker.deliver`."""

    def _message(self, delivery: Delivery) -> bytes:
        return delivery.item

    def take(self, read: Callable[[Delivery], T | None], seconds: float = 1.0) -> T | None:
        """Wait for a message and a free thread. Whoever gets one must `release` its delivery.

        `read` turns a delivery into the backend's message, or None if that is gone. One that it rejects is parked.
        """
        deadline = time.monotonic() + seconds
        while delivery := self._claim(deadline):
            try:
                if (message := read(delivery)) is not None:
                    return message
            except BrokerError as error:
                log.warning("%s", error)
                self.release(delivery, settled=False)
                return None
            except Exception as error:
                self.park(delivery, error)
            else:
                self.release(delivery, settled=True)
        return None

    def park(self, delivery: Delivery, error: Exception) -> None:
        """Keep a message that is not in the backend's format. The error's text is left out, since it may quote it."""
        reason = f"it is not a message that unijob sent ({type(error).__name__})"
        try:
            self.worker.park_unreadable(self._message(delivery), delivery.queue, reason)
        except (BrokerError, NotSettled) as failure:
            log.warning("%s", failure)
            self.release(delivery, settled=False)
        else:
            self.release(delivery, settled=True)


class Ticket:
    """One message in a backend's worker. It stands in for the job's arguments, so that the backend has none to log."""

    def __init__(self, consumer: Consumer, delivery: Delivery, payload: str) -> None:
        self._consumer, self._claim, self._payload = consumer, delivery, payload
        self._settled = False

    def run(self) -> None:
        try:
            self._consumer.deliver(self._payload, self._claim)
        except JobFailed:
            self._settled = True
            raise
        self._settled = True

    def release(self) -> None:
        self._consumer.release(self._claim, settled=self._settled)

    def __repr__(self) -> str:
        return "..."


def set_log_level(level: int, *loggers: str) -> None:
    for name in loggers:
        logging.getLogger(name).setLevel(level)
