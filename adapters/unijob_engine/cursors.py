"""Handing waiting messages over to another backend, from Redis or SQLite, beside live workers.

A batch is first set aside in one step, so that no worker runs it as well, and is deleted once the other backend has
it. What a killed migration has set aside goes back at the start of the next one, or by a worker after `ASIDE` seconds.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import Any, Protocol

from unijob.adapter import Choose, Envelope, Move, Waiting

ASIDE = 60.0
BATCH = 500
BATCH_BYTES = 4 * 1024 * 1024
PRIORITY_LEVELS = 25  # unijob's ten, the half steps between them, and some of a host's
SEARCHED = 10_000
_PAGE = 100


class MessageCursor(Protocol):
    """A way through one list, sorted set or table of messages."""

    @property
    def timed(self) -> bool:
        """Whether it holds delayed messages, which may have come due."""

    def size(self) -> int: ...

    def heads(self) -> Sequence[Waiting | None]:
        """The first message of each priority."""

    def page(self, after: Any, most: int) -> Sequence[tuple[Any, Waiting | None]]:
        """The messages that follow `after`, each with what tells it from the others. None is one that is gone.

        A page ends early at about `BATCH_BYTES`.
        """

    def set_aside(self, after: Any, handles: Sequence[Any]) -> list[int]:
        """Take these from the workers' reach, and return the places in `handles` of those that were still there."""

    def drop(self, handles: Sequence[Any]) -> None:
        """Delete what is set aside."""

    def put_back(self) -> None:
        """Return all that is set aside of this queue, to the front."""


def browse(cursors: Sequence[MessageCursor], *, delayed: bool) -> Iterator[Waiting]:
    """One queue's ready messages, or its delayed ones. See `unijob.adapter.Browsing`."""
    for cursor in cursors:
        if delayed and not cursor.timed:
            continue
        messages = _messages(cursor)
        if cursor.timed and not delayed:  # those that are due come first
            messages = takewhile(lambda waiting: not waiting.delayed, messages)
        yield from (waiting for waiting in messages if waiting.delayed == delayed)


def heads(cursors: Sequence[MessageCursor]) -> list[Waiting]:
    return [waiting for cursor in cursors for waiting in cursor.heads() if waiting]


def due_later(cursors: Sequence[MessageCursor]) -> int:
    """How many of a host's own tasks wait for their time among the first ready messages, until a worker takes them."""
    ready = (waiting for cursor in cursors if not cursor.timed for waiting in _messages(cursor))
    return sum(waiting.delayed for waiting in islice(ready, SEARCHED))


def _messages(cursor: MessageCursor) -> Iterator[Waiting]:
    unseen = cursor.size()  # so that producers cannot keep this going
    after = None
    while unseen > 0:
        page = cursor.page(after, _PAGE)
        if not page:
            return
        unseen -= len(page)
        after, _ = page[-1]
        yield from (waiting for _, waiting in page if waiting)


def sweep(cursors: Sequence[MessageCursor], choose: Choose, move: Move) -> None:
    """Go through one queue, which has a cursor for each place that its jobs wait in."""
    cursors[0].put_back()
    for cursor in cursors:
        _sweep_one(cursor, choose, move)


def _sweep_one(cursor: MessageCursor, choose: Choose, move: Move) -> None:
    unseen = cursor.size()  # so that producers cannot keep this going
    last_to_stay = None
    while unseen > 0:
        after = last_to_stay
        page = cursor.page(after, min(unseen, BATCH))
        if not page:
            return
        unseen -= len(page)
        wanted = []
        for handle, waiting in page:
            envelope = choose(waiting) if waiting else None
            if envelope:
                wanted.append((handle, envelope))
            else:
                last_to_stay = handle
        if wanted:
            _move_batch(cursor, after, wanted, move)


def _move_batch(cursor: MessageCursor, after: Any, wanted: list[tuple[Any, Envelope]], move: Move) -> None:
    try:
        places = cursor.set_aside(after, [handle for handle, _ in wanted])
        taken = [wanted[place] for place in places]
        move([envelope for _, envelope in taken])
    except BaseException:
        cursor.put_back()
        raise
    cursor.drop([handle for handle, _ in taken])
