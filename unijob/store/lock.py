"""A lock in the store, under a lease."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from unijob._timings import timings
from unijob.errors import StoreError
from unijob.store.base import Store

_FREE = b"-"  # what earlier releases leave of a lock for a second


class Lock:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._key, self._holder = store, store.scoped(name), os.urandom(8).hex().encode()
        self._renewed = 0.0

    @contextmanager
    def if_free(self) -> Iterator[Self | None]:
        """Hold the lock for a block. The block gets None if another process has it."""
        if not self.renew():
            yield None
            return
        try:
            yield self
        finally:
            with suppress(StoreError):  # its lease runs out
                self.release()

    def renew(self) -> bool:
        """Take the lock or keep it, and return whether it is ours."""
        began = time.monotonic()
        if self._store.read(self._key) not in (None, _FREE, self._holder):
            return False

        def take(old: bytes | None) -> tuple[bytes, float, bool]:
            if old is None or old in (_FREE, self._holder):
                return self._holder, timings.lease, True
            return old, timings.lease, False

        ours = self._store.change(self._key, take)
        if ours:
            self._renewed = began
        return ours

    def check(self) -> None:
        """Call this between steps of the work. It renews the lease in time, and raises if the lock is lost."""
        if time.monotonic() - self._renewed >= timings.renew and not self.renew():
            raise StoreError("This process was paused for so long that another has taken over its work.")

    def release(self) -> None:
        if self.renew():
            self._store.change(self._key, lambda old: (_FREE, 0, None))
