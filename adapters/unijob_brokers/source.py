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
class Claim:
    queue: str
    priority: int
    token: Any
    """What the broker knows it by."""
    item: bytes
    """What stood in the backend's queue: the message, or its id."""
    crashes: int
    """How often a run of it began and never ended."""


class Source(ABC):
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.losses = 0
        """How often it has lost a connection that it needs."""

    @abstractmethod
    def release(self, claim: Claim, *, settled: bool) -> None:
        """Acknowledge a message, or give it back."""

    @abstractmethod
    def _claim(self, deadline: float) -> Claim | None: ...

    @abstractmethod
    def deliver(self, payload: str, claim: Claim) -> None:
        """As `Worker.deliver`."""

    def _message(self, claim: Claim) -> bytes:
        return claim.item

    def take(self, read: Callable[[Claim], T | None], seconds: float = 1.0) -> T | None:
        """Wait for a message and a free thread. Whoever gets one must `release` its claim.

        `read` turns a claim into the backend's message, or None if that is gone. One that it rejects is parked.
        """
        deadline = time.monotonic() + seconds
        while claim := self._claim(deadline):
            try:
                if (message := read(claim)) is not None:
                    return message
            except BrokerError as error:
                log.warning("%s", error)
                self.release(claim, settled=False)
                return None
            except Exception as error:
                self.park(claim, error)
            else:
                self.release(claim, settled=True)
        return None

    def park(self, claim: Claim, error: Exception) -> None:
        """Keep a message that is not in the backend's format. The error's text is left out, since it may quote it."""
        reason = f"it is not a message that unijob sent ({type(error).__name__})"
        try:
            self.worker.park_unreadable(self._message(claim), claim.queue, reason)
        except (BrokerError, NotSettled) as failure:
            log.warning("%s", failure)
            self.release(claim, settled=False)
        else:
            self.release(claim, settled=True)


class Ticket:
    """One message in a backend's worker. It stands in for the job's arguments, so that the backend has none to log."""

    def __init__(self, source: Source, claim: Claim, payload: str) -> None:
        self._source, self._claim, self._payload = source, claim, payload
        self._settled = False

    def run(self) -> None:
        try:
            self._source.deliver(self._payload, self._claim)
        except JobFailed:
            self._settled = True
            raise
        self._settled = True

    def release(self) -> None:
        self._source.release(self._claim, settled=self._settled)

    def __repr__(self) -> str:
        return "..."


def set_log_level(level: int, *loggers: str) -> None:
    for name in loggers:
        logging.getLogger(name).setLevel(level)
