"""Holding tasks under a lease, by the hooks that Huey's stock consumer calls."""

import logging
import os
import threading
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from huey import Huey
from huey.utils import utcnow

from unijob_brokers.inbox import RENEW_EVERY

log = logging.getLogger("unijob")

_POLL_EVERY = 0.05
_POLLS = 20


@dataclass(frozen=True)
class Receipt:
    token: str
    digest: str
    crashes: int


class Leasing:
    """The part of a storage that is the same for all."""

    blocking = True  # `reserve` does its own waiting
    _pid: int | None = None
    _held: set[str]

    def claim(self, token: str) -> tuple[bytes, Receipt] | None:
        raise NotImplementedError

    def renew(self, tokens: list[str]) -> None:
        raise NotImplementedError

    def finish(self, receipt: Receipt) -> None:
        raise NotImplementedError

    def running(self) -> int:
        raise NotImplementedError

    def reserve(self) -> tuple[bytes | None, Receipt | None]:
        with _starting:
            if self._pid != os.getpid():  # each worker process renews its own
                self._pid, self._held = os.getpid(), set()
                threading.Thread(target=self._keep_renewing, name="unijob-leases", daemon=True).start()
        for _ in range(_POLLS):
            if found := self.claim(os.urandom(12).hex()):
                self._held.add(found[1].token)
                return found
            time.sleep(_POLL_EVERY)
        return None, None

    def ack(self, receipt: Receipt) -> None:
        self.let_go(receipt)
        self.finish(receipt)

    def let_go(self, receipt: Receipt) -> None:
        self._held.discard(receipt.token)

    def _keep_renewing(self) -> None:
        while True:
            time.sleep(RENEW_EVERY)
            try:
                if tokens := list(self._held):
                    self.renew(tokens)
            except Exception as error:
                log.warning("Renewing leases failed: %s", error)


_starting = threading.Lock()


class LeasedHuey(Huey):
    def dequeue(self) -> Any:
        data, receipt = self.storage.reserve()
        if data is None:
            return None
        try:
            task = self.deserialize_task(data)
        except Exception:
            self.storage.ack(receipt)  # dropped, as by the stock class
            raise
        task.receipt = receipt
        return task

    def execute(self, task: Any, timestamp: datetime | None = None) -> Any:
        receipt = task.receipt
        try:
            return super().execute(task, timestamp)
        finally:
            if receipt:  # after an error or an interrupt no ack follows, and the lease has to run out
                self.storage.let_go(receipt)

    def read_schedule(self, timestamp: datetime | None = None) -> list[Any]:
        """Called once a second by the consumer's scheduler, which is left nothing to enqueue."""
        if not isinstance(self.storage, Leasing):  # immediate mode
            return list(super().read_schedule(timestamp))
        storage: Any = self.storage
        storage.recover()
        for key, data in storage.due(timestamp or (utcnow() if self.utc else datetime.now())):  # noqa: DTZ005
            try:
                priority = self.deserialize_task(data).priority
            except Exception:
                priority = None  # a worker will report it
            storage.promote(key, data, priority)
        return []
