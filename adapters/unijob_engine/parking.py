"""Naming parked records, where the broker does not, and going through them by those names."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from unijob.adapter import Parked

Key = TypeVar("Key", str, tuple[str, str])

_HELD = 20_000
ID_AT = 17
"""Where the job's id starts in a key."""


def key_of(parked: Parked) -> str:
    """Each failure gets a new key, so that removing one record never removes a later one of the same job."""
    return f"{time.time_ns():016x}-{parked.id}"


def oldest_first(scan: Callable[[], Iterable[Key]]) -> Iterator[Key]:
    """The keys that are there now, so that a job which is retried and fails again is not met twice.

    `scan` gives them in any order. It is repeated, so that only so many are in memory.
    """
    newest = max(scan(), default=None)
    done = None  # the last key that was given
    while newest and done != newest:
        page = heapq.nsmallest(_HELD, (key for key in scan() if key <= newest and (not done or done < key)))
        yield from dict.fromkeys(page)  # Redis may give one twice
        done = page[-1] if page else newest
