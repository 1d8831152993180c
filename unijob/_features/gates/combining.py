"""Making the changes that many threads ask of one record in one write.

A change is a read and a conditional write, which fails if another came between. Fifty threads that each did their
own would mostly undo each other's. So they queue up, and the first makes the changes of all that wait by then.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from unijob._fork import PerProcess
from unijob.errors import StoreError

Step = Callable[[Any], Any]
Write = Callable[[Sequence[Step]], list[Any]]
"""Applies steps to the record in one change, and returns their values."""


class _Change:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.done = False
        self.value: Any = None
        self.error: StoreError | None = None
        self.turn = threading.Lock()
        """It is released when the change is done, or has become the first of its queue."""
        self.turn.acquire()


class _Queues:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_record: dict[Hashable, list[_Change]] = {}

    def make(self, record: Hashable, ours: _Change, write: Write) -> None:
        try:
            with self._lock:
                queue = self._by_record.setdefault(record, [])
                queue.append(ours)
                is_first = len(queue) == 1
            if not is_first:
                ours.turn.acquire()
            if not ours.done:
                _make_all(list(queue), write)
        finally:  # also when this thread is interrupted, or all behind it would wait for ever
            self._leave(record, ours)

    def _leave(self, record: Hashable, ours: _Change) -> None:
        with self._lock:
            queue = self._by_record.get(record, [])
            if ours not in queue:
                return
            was_first = queue[0] is ours
            queue.remove(ours)
            if was_first:
                done = [change for change in queue if change.done]
                queue[:] = [change for change in queue if not change.done]
                for change in [*queue[:1], *done]:
                    change.turn.release()
            if not queue:
                del self._by_record[record]


_queues = PerProcess(_Queues)


def combined(record: Hashable, step: Step, write: Write) -> Any:
    """Apply `step` to a record, together with those of other threads, and return its value."""
    ours = _Change(step)
    _queues.get().make(record, ours, write)
    if ours.error:
        raise StoreError(str(ours.error)) from ours.error.__cause__
    return ours.value


def _make_all(batch: list[_Change], write: Write) -> None:
    """After any error but an outage, the others are still to do, and the next thread does them."""
    try:
        for change, value in zip(batch, write([change.step for change in batch]), strict=True):
            change.value = value
    except StoreError as error:
        for change in batch:
            change.error = error
    for change in batch:
        change.done = True
