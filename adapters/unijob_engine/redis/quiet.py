"""Remembering which of a worker's many queues have nothing for it, so that a job does not pay for them all."""

import math
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import filterfalse


class QuietQueues:
    """A queue is quiet from a look that found nothing there, until there is news of it."""

    def __init__(self) -> None:
        self._quiet: set[str] = set()
        self._latest_news: dict[str, float] = {}
        self._lock = threading.Lock()

    def others(self, queues: Iterable[str]) -> Iterator[str]:
        """Those of the queues that are worth a look, in their order."""
        return filterfalse(self._quiet.__contains__, queues)

    def note_nothing(self, queues: Iterable[str], looked_at: float) -> None:
        """`looked_at` is `time.monotonic()` from before the look, so that news which came during it still counts."""
        with self._lock:
            self._quiet.update(queue for queue in queues if self._latest_news.get(queue, -math.inf) < looked_at)

    def note_news(self, queues: Iterable[str]) -> None:
        with self._lock:
            now = time.monotonic()
            for queue in queues:
                self._latest_news[queue] = now
                self._quiet.discard(queue)
