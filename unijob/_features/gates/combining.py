"""Making the changes that many threads ask of one record in one write.

A change is a read and a conditional write, which fails if another came between. Fifty threads that each did their
own would mostly undo each other's.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from unijob._fork import PerProcess
from unijob.errors import StoreError

Step = Callable[[Any], Any]


class _Change:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.done = False
        self.value: Any = None
        self.error: StoreError | None = None


class _Changes:
    """The changes that wait for one record. Whoever has the lock makes them all."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.waiting: list[_Change] = []


class _Records:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.changes = weakref.WeakValueDictionary[Hashable, _Changes]()


_records = PerProcess(_Records)


def combined(record: Hashable, step: Step, write: Callable[[Sequence[Step]], list[Any]]) -> Any:
    """Return the value of `step`. `write` applies steps to the record in one change, and returns their values."""
    records = _records.get()
    with records.lock:
        changes = records.changes.setdefault(record, _Changes())
    ours = _Change(step)
    changes.waiting.append(ours)
    try:
        with changes.lock:
            if not ours.done:
                _make([change for change in list(changes.waiting) if not change.done], write)
    finally:
        changes.waiting.remove(ours)
    if ours.error:
        raise StoreError(str(ours.error)) from ours.error.__cause__
    return ours.value


def _make(batch: list[_Change], write: Callable[[Sequence[Step]], list[Any]]) -> None:
    """After any error but an outage, the others are still to do, and the next thread does them."""
    try:
        for change, value in zip(batch, write([change.step for change in batch]), strict=True):
            change.value = value
    except StoreError as error:
        for change in batch:
            change.error = error
    for change in batch:
        change.done = True
