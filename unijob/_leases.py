"""Telling a dead worker's lease from one that only could not be renewed."""

import hashlib
import logging
import time
from collections.abc import Callable, Collection

from unijob._timings import timings

log = logging.getLogger("unijob")


def digest(item: bytes) -> str:
    """The name under which an item's crashes are counted."""
    return hashlib.sha1(item, usedforsecurity=False).hexdigest()


class Reaper:
    """Takes a job back only once its lease has stayed expired for the grace, on a broker that accepts writes.

    Every lease runs out at once when writes are refused for a while, the machine is paused or its clock steps. The
    live holders renew theirs within the grace.
    """

    def __init__(self) -> None:
        self._expired_since: dict[str, float] = {}

    def reap(self, requeue: Callable[[Collection[str]], Collection[str]], own: Collection[str] = ()) -> None:
        """`requeue` takes back the leases with these tokens if they are expired, and returns the other expired ones."""
        known = self._expired_since
        self._expired_since = {}  # after an error, the grace begins again
        began = time.monotonic()
        overdue = [token for token, since in known.items() if began - since >= timings.grace and token not in own]
        expired = requeue(overdue)
        self._expired_since = {token: known.get(token, time.monotonic()) for token in expired}
        if overdue:
            log.warning("A worker stopped renewing its leases. Its jobs go back to their queues: %d.", len(overdue))
