"""Holding tasks under a lease, by the hooks that Huey's stock consumer calls."""

import os
import time
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from huey import Huey

from unijob._fork import PerProcess
from unijob._leases import Reaper
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.adapter import require_version
from unijob.store.presence import Presence, RollCall

_POLL_EVERY = 0.05
_POLLS = 20


@dataclass(frozen=True)
class Receipt:
    """Huey keeps this with a task that it has reserved, and gives it back to acknowledge that task."""

    token: str
    digest: str
    crashes: int


class Leasing:
    """This mixin has what the leased storages share. Each of them adds the methods that raise here."""

    blocking = True  # `reserve` does its own waiting

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._reaper = Reaper()
        self._presence = self.make_presence()
        self._roll_call = RollCall(self._presence)
        self._held = PerProcess(self._start_renewing)
        self._abandoned: dict[str, float] = {}

    def make_presence(self) -> Presence:
        raise NotImplementedError

    def recover(self, overdue: Collection[str]) -> list[str]:
        """See `Reaper.reap`."""
        raise NotImplementedError

    def claim(self, token: str) -> tuple[bytes, Receipt] | None:
        raise NotImplementedError

    def renew(self, tokens: list[str]) -> None:
        raise NotImplementedError

    def finish(self, receipt: Receipt) -> None:
        raise NotImplementedError

    def give_back(self, token: str) -> None:
        raise NotImplementedError

    def running(self) -> int:
        raise NotImplementedError

    def reserve(self) -> tuple[bytes | None, Receipt | None]:
        for _ in range(_POLLS):
            token = self._presence.show() + os.urandom(6).hex()
            found = self.claim(token)
            if found:
                self._held.get().add(token)
                return found
            time.sleep(_POLL_EVERY)
        return None, None

    def ack(self, receipt: Receipt) -> None:
        self.let_go(receipt)
        self.finish(receipt)

    def let_go(self, receipt: Receipt) -> None:
        self._held.get().discard(receipt.token)

    def abandon(self, receipt: Receipt) -> None:
        """Give a task back later. Its lease would not run out, since this process is seen to live."""
        self._abandoned[receipt.token] = time.monotonic() + timings.lease

    def reap(self) -> None:
        """Put the tasks of dead workers back on the queue."""
        self._reaper.reap(lambda overdue: self._roll_call.absent(self.recover(overdue)))

    def _start_renewing(self) -> set[str]:
        Periodic("Renewing leases", self._keep_up, timings.renew).start()
        return set()

    def _keep_up(self) -> None:
        held = list(self._held.get())
        if held:
            self.renew(held)
            self._presence.show()
        for token, due in list(self._abandoned.items()):
            if time.monotonic() >= due:
                self.give_back(token)
                del self._abandoned[token]


class LeasedHuey(Huey):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_version(type(self).__name__, huey="3.5.5")  # earlier ones acknowledge nothing
        super().__init__(*args, **kwargs)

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
        except Exception:
            if receipt:  # no ack follows
                self.storage.abandon(receipt)
            raise
        finally:
            if receipt:  # after an interrupt no ack follows either, and the lease has to run out
                self.storage.let_go(receipt)

    def read_schedule(self, timestamp: datetime | None = None) -> list[Any]:
        """The consumer's scheduler calls this once a second, and is left nothing to enqueue."""
        if not isinstance(self.storage, Leasing):  # immediate mode
            return list(super().read_schedule(timestamp))
        storage: Any = self.storage
        storage.reap()
        if timestamp is None:
            timestamp = datetime.now(UTC if self.utc else None).replace(tzinfo=None)
        for key, data in storage.due(timestamp):
            try:
                priority = self.deserialize_task(data).priority
            except Exception:
                priority = None  # a worker will report it
            storage.promote(key, data, priority)
        return []
