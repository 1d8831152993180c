"""A lock in the store, under a lease."""

import os
import time

from unijob._timings import timings
from unijob.errors import StoreError
from unijob.store.base import Store

_FREE = b"-"


class Lock:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._key, self._holder = store, store.scoped(name), os.urandom(8).hex().encode()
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
            raise StoreError("This process was paused for so long that another has taken over its work.")

    def release(self) -> None:
        if self.renew():
            self._store.change(self._key, lambda old: (_FREE, 1, None))
