"""Whether the store's keys go under the host's `global_keyprefix`.

They do, since the host's Redis user may be allowed no others. But 0.3.0 kept the store outside the prefix, and for an
application that has used it there, it stays there. The first process of a later release decides which holds, before it
writes anything, and records that for all the others.
"""

import math
import time
from hashlib import sha256
from typing import Any

from redis.exceptions import NoPermissionError

from unijob.adapter import queue_prefix

_INSIDE = b"inside"
_OUTSIDE = b"outside"
_READ_EVERY = 2.0


class StorePlace:
    def __init__(self, namespace: str, scope: str) -> None:
        """`namespace` starts the adapter's own keys, and `scope` is its `store_scope`."""
        self._namespace = namespace
        self._scope = scope
        self._place: bytes | None = None
        self._read_at = -math.inf

    def is_inside(self, client: Any) -> bool:
        """The record is read again now and then, so that all processes still agree after Redis has come back empty."""
        if time.monotonic() - self._read_at > _READ_EVERY:
            record = f"{self._namespace}:store"
            place = client.get(record)
            if place is None:
                client.set(record, self._place or self._decide(client), nx=True)
                place = client.get(record)
            self._place = place
            self._read_at = time.monotonic()
        return self._place != _OUTSIDE

    def _decide(self, client: Any) -> bytes:
        """A store outside the prefix may also be another application's. These keys are as 0.3.0 wrote them."""
        store = ".".join(filter(None, ["unijob-store", queue_prefix()]))
        pauses = f"{store}:pauses:{sha256(f'{self._scope} '.encode()).hexdigest()[:8]}"
        try:
            if not client.exists(f"{store}:format"):
                return _INSIDE
            has_sent_jobs = client.exists(f"{self._namespace}:queues")
            return _OUTSIDE if has_sent_jobs or client.exists(pauses) else _INSIDE
        except NoPermissionError:
            return _INSIDE
