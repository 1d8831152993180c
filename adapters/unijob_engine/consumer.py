"""Where a backend's worker gets its messages: one for each free thread, and none ahead."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from unijob.adapter import Answer, JobFailed, NotSettled, Worker, log_failure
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
    def execute(self, payload: str, delivery: Delivery) -> Answer: ...

    @abstractmethod
    def ack(self, delivery: Delivery) -> None: ...

    @abstractmethod
    def nack(self, delivery: Delivery) -> None:
        """Give the message back."""

    @abstractmethod
    def _fetch(self, seconds: float) -> Delivery | None: ...

    def _message(self, delivery: Delivery) -> bytes:
        return delivery.item

    def take(self, read: Callable[[Delivery], T | None], seconds: float = 1.0) -> T | None:
        """Wait for a message and a free thread. Whoever gets one must `ack` or `nack` its delivery.

        `read` turns a delivery into the backend's message, or None if that is gone. One that it rejects is parked.
        """
        while delivery := self._fetch(seconds):
            try:
                if (message := read(delivery)) is not None:
                    return message
            except BrokerError as error:
                log.warning("%s", error)
                self.nack(delivery)
                return None
            except Exception as error:
                self.park(delivery, error)
            else:
                self.ack(delivery)
        return None

    def park(self, delivery: Delivery, error: Exception) -> None:
        """Keep a message that is not in the backend's format. The error's text is left out, since it may quote it."""
        reason = f"it is not a message that unijob sent ({type(error).__name__})"
        try:
            self.worker.park_unreadable(self._message(delivery), delivery.queue, reason)
        except (BrokerError, NotSettled) as failure:
            log.warning("%s", failure)
            self.nack(delivery)
        else:
            self.ack(delivery)


class Handle:
    """One message in a backend's worker. It stands in for the job's arguments, so that the backend has none to log."""

    def __init__(self, consumer: Consumer, delivery: Delivery, payload: str) -> None:
        self._consumer, self._delivery, self._payload = consumer, delivery, payload
        self._answer: Answer | None = None
        self.error: JobFailed | NotSettled | None = None
        """What a backend that counts failures is to count. It has been logged."""

    def run(self) -> None:
        self._answer = self._consumer.execute(self._payload, self._delivery)
        try:
            self._answer.result()
        except JobFailed as failed:
            log_failure(failed)
            self.error = failed if failed.parked else None
        except NotSettled as reason:
            log.warning("%s", reason)
            self.error = reason

    def finish(self) -> None:
        if self._answer and not self._answer.unsettled:
            self._consumer.ack(self._delivery)
        else:
            self._consumer.nack(self._delivery)

    def __repr__(self) -> str:
        return "..."


def set_log_level(level: int, *loggers: str) -> None:
    for name in loggers:
        logging.getLogger(name).setLevel(level)
