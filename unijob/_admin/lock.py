"""One command at a time may take jobs off a backend. Two would each send the same job on."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Inspecting, supports
from unijob._admin.status import every_queue
from unijob._config.settings import settings
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import StoreError
from unijob.store import factory
from unijob.store.base import Store

log = logging.getLogger("unijob")

_FREE = b"-"


@contextmanager
def exclusively(adapter: Adapter) -> Iterator[Callable[[], None]]:
    """Hold a lock in the backend's own store. Gives a function that raises if the lock has been lost.

    A broker without a store has to keep readers apart by itself, as RabbitMQ does.
    """
    store = factory.implied_by(adapter, settings().queue_prefix)
    if not store or _is_empty(adapter):  # so that looking at a mistyped path makes no file
        yield lambda: None
        return
    lock = _Lock(store)
    if not lock.renew():
        log.warning("Waiting for another command that retries, discards or moves jobs of %s.", adapter.name)
        while not lock.renew():
            time.sleep(0.1)

    try:
        with Periodic("Renewing a lock", lock.check, timings.renew):
            yield lock.check
    finally:
        with suppress(StoreError):
            lock.release()


def _is_empty(adapter: Adapter) -> bool:
    queues = every_queue(adapter)
    return supports(adapter, Inspecting) and not any(any(astuple(each)) for each in adapter.counts(queues).values())


class _Lock:
    def __init__(self, store: Store) -> None:
        self._store, self._key, self._holder = store, store.scoped("lock"), os.urandom(8).hex().encode()
        self._renewed = 0.0

    def renew(self) -> bool:
        began = time.monotonic()
        if self._store.read(self._key) not in (None, _FREE, self._holder):
            return False

        def take(old: bytes | None) -> tuple[bytes, float, bool]:
            ours = old in (None, _FREE, self._holder)
            return self._holder if ours or not old else old, timings.lease, ours

        if ours := self._store.change(self._key, take):
            self._renewed = began
        return ours

    def check(self) -> None:
        if time.monotonic() - self._renewed >= timings.renew and not self.renew():
            raise StoreError("This command was paused for so long that another has taken over; run it again.")

    def release(self) -> None:
        if self.renew():
            self._store.change(self._key, lambda old: (_FREE, 1, None))
