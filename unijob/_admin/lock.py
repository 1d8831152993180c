"""One command at a time may take jobs off a backend. Two would each send the same job on."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Inspecting, implements
from unijob._admin.status import counts_of
from unijob._config.settings import settings
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import StoreError
from unijob.store import factory
from unijob.store.lock import Lock

log = logging.getLogger("unijob")


@contextmanager
def exclusively(adapter: Adapter) -> Iterator[Callable[[], None]]:
    """Hold a lock in the backend's own store. Gives a function that raises if the lock has been lost.

    A broker without a store has to keep readers apart by itself, as RabbitMQ does.
    """
    holding = getattr(adapter, "holding", None)
    store = holding.store if holding else factory.implied_by(adapter, settings().queue_prefix)
    if not store or _is_empty(adapter):  # so that looking at a mistyped path makes no file
        yield lambda: None
        return
    lock = Lock(store, "lock")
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
    return implements(adapter, Inspecting) and not any(any(astuple(each)) for each in counts_of(adapter).values())
