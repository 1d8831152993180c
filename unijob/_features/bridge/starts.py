"""Noting in the store that a task has started, on a backend that cannot tell whether a message had begun."""

from unijob._features.base import digest
from unijob._serialization.envelope import Envelope
from unijob.store.base import Store

_RUNNING = b"running"
_ENDED = b"ended"
_KEPT = 365 * 86_400.0
_KEPT_ONCE_ENDED = 86_400.0  # its message comes again if the worker is killed just before the ack


class StartedBefore(Exception):
    def __init__(self, *, ended: bool) -> None:
        self.ended = ended


def claim(store: Store, envelope: Envelope) -> None:
    """Raises `StartedBefore` unless this is the message's first start."""
    earlier = store.change(_key(envelope), lambda old: (old or _RUNNING, _KEPT, old))
    if earlier:
        raise StartedBefore(ended=earlier == _ENDED)


def note_end(store: Store, envelope: Envelope) -> None:
    store.change(_key(envelope), lambda old: (_ENDED, _KEPT_ONCE_ENDED, None))


def _key(envelope: Envelope) -> str:
    """It stays the same while a message only waits, and changes whenever the task is meant to start again."""
    return f"started:{digest(f'{envelope.id} {envelope.enqueued_at.timestamp()} {envelope.resumptions}')}"
