"""Counting the runs of a message that began and never ended, for a broker that does not.

A job that kills a stock worker's whole process comes back as the very same message, so it would do that for ever.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from hashlib import sha256

from unijob._adapter.base import Adapter
from unijob._config.settings import settings
from unijob._fork import PerProcess
from unijob.errors import StoreError
from unijob.store import factory
from unijob.store.base import Store

log = logging.getLogger("unijob")

_KEPT_FOR = 7 * 24 * 3600.0  # a count is left behind only if its message never comes back


class CrashCounter:
    """Use it only for messages that may have been delivered before, since each costs requests to the store."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._one_suspect = PerProcess(threading.Lock)

    @cached_property
    def store(self) -> Store | None:
        """The broker's own if it has one, since that is up whenever messages arrive."""
        return factory.implied_by(self._adapter, None) or settings().opened_store

    @contextmanager
    def counting(self, message: str, *, redelivered: bool) -> Iterator[int]:
        """Stand around a delivery, and give the number of its crashes so far. `message` tells it from all others.

        With `redelivered`, the broker has said that there was a first delivery, which nobody counted.
        """
        key = f"crashes:{sha256(message.encode(errors='replace')).hexdigest()[:32]}"
        with ExitStack() as delivery:
            crashes = 0
            try:
                if self.store:
                    crashes = self._begin(self.store, key, delivery)
            except StoreError as error:
                log.warning("A job runs, but it is not counted if it kills its worker. %s", error)
            # By itself, a redelivery is no crash: the worker before may only have fetched the message ahead.
            if crashes and redelivered:
                crashes += 1
            yield crashes

    def _begin(self, store: Store, key: str, delivery: ExitStack) -> int:
        crashes = int(store.read(key) or 0)
        if crashes:
            # All the jobs of a process die with it. One at a time, only the one that kills it is counted again.
            delivery.enter_context(self._one_suspect.get())
        store.change(key, lambda old: (b"%d" % (crashes + 1), _KEPT_FOR, None))
        delivery.callback(self._end, store, key)
        return crashes

    def _end(self, store: Store, key: str) -> None:
        with suppress(StoreError):  # the count expires
            store.change(key, lambda old: (b"0", 0, None))
