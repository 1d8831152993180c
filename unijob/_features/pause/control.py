"""Getting control messages past a paused queue.

A stock worker takes every message, and handles a control message whether or not its queue is paused. `unijob worker`
takes nothing from a paused queue, and the pause may come after the send. So the sender keeps a copy of the message in
the store, and a worker handles that copy if it finds the queue paused.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

from msgspec import Raw

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config.settings import settings
from unijob._features.base import backend_name, digest
from unijob._features.pause.pauses import Pauses
from unijob._features.unfinished import unfinished
from unijob._middleware import Handler, handler_for
from unijob._serialization.envelope import Envelope
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import BrokerError, StoreError, UnreadableMessage
from unijob.store.base import HELD, Store
from unijob.store.lock import Lock

log = logging.getLogger("unijob")

_QUEUE = 12  # how many characters of an entry stand for its queue
_POLL = 0.25
_COPY_KEPT = timedelta(days=1)
_NOTE_KEPT = timedelta(days=180)


def keep_copy(adapter: Adapter, message: Envelope) -> None:
    """Call this before a control message is sent. With the store down, the message only goes to the broker."""
    if store := _store_of_copies(adapter):
        with suppress(StoreError):
            store.vet()
            store.add_entries(
                _copies(store, adapter), {_entry(message): settings().keys.seal(message).dumps().encode()}
            )


def forget_copy(adapter: Adapter, message: Envelope) -> None:
    """Call this when a control message is handled, or has not been sent after all."""
    if store := _store_of_copies(adapter):
        name, entry = _copies(store, adapter), _entry(message)
        unfinished.get().write((store, name, entry), lambda: store.remove_entry(name, entry))


def past_pauses(handler: Handler) -> Handler:
    """Wrap the handler of messages that have a copy, so that it gets either the message or its copy."""
    return _CopiedHandler(handler)


@dataclass
class _CopiedHandler:
    """The queue may be paused while its message is being handled, so a lock keeps the copy from being handled too."""

    handler: Handler

    def __call__(self, message: Envelope, adapter: Adapter) -> None:
        """Handle the broker's message. With the store down, its copy counts as not handled."""
        store = _store_of_copies(adapter)
        with ExitStack() as held:
            with suppress(StoreError):
                while store and not held.enter_context(_lock_of(store, message)):
                    time.sleep(_POLL)
                if store and store.entry(_handled(store, adapter), _entry(message)):
                    store.remove_entry(_handled(store, adapter), _entry(message))
                    forget_copy(adapter, message)
                    return
            self.handler(message, adapter)
            forget_copy(adapter, message)

    def handle_copy(self, store: Store, message: Envelope, adapter: Adapter) -> None:
        entry = _entry(message)
        with _lock_of(store, message) as is_ours:
            if not is_ours:
                return
            if store.entry(_copies(store, adapter), entry) and not store.entry(_handled(store, adapter), entry):
                store.add_entries(_begun(store, adapter), {entry: message.dumps().encode()})
                self.handler(message, adapter)
                note = message.replace(arguments=Raw(b"null"), sealed=None)
                store.add_entries(_handled(store, adapter), {entry: note.dumps().encode()})
            forget_copy(adapter, message)
            store.remove_entry(_begun(store, adapter), entry)


@contextmanager
def _lock_of(store: Store, message: Envelope) -> Iterator[bool]:
    with Lock(store, f"control:{_entry(message)}").if_free() as lock:
        if not lock:
            yield False
            return
        with Periodic("Renewing the lock of a control message", lock.renew, timings.renew):
            yield True


def handle_copies(pauses: Pauses, adapter: Adapter) -> None:
    """Handle the copies whose queue is paused. One worker at a time does."""
    store, name = pauses.store, _copies(pauses.store, adapter)
    if not store.first_entries(name, 1):
        return
    with Lock(store, name).if_free() as lock:
        after = ""
        while lock and (found := store.first_entries(name, 1, after)):
            lock.check()
            [(after, payload)] = found
            try:
                message = Envelope.loads(payload)
            except UnreadableMessage:  # it is from a later release
                continue
            if pauses.state.is_paused(message.queue):
                _handle_copy(store, adapter, message)
            else:
                after = after[:_QUEUE] + "g"  # which sorts after all the entries of that queue


def finish_begun_copies(store: Store, adapter: Adapter) -> None:
    """Finish a copy even after the resume, since its sender may have died before it sent the message itself."""
    for _, payload in store.entries(_begun(store, adapter), page=20):
        with suppress(UnreadableMessage):
            _handle_copy(store, adapter, Envelope.loads(payload))


def forget_old_copies(pauses: Pauses, adapter: Adapter) -> None:
    """Remove what is left where a sender died before its send, or the broker lost the message."""
    store = pauses.store
    for name, kept in [(_copies(store, adapter), _COPY_KEPT), (_handled(store, adapter), _NOTE_KEPT)]:
        for entry, payload in store.entries(name, page=20):
            with suppress(UnreadableMessage):
                message = Envelope.loads(payload)
                # A note that a copy was handled has to outlast the backlog before the broker's own message.
                if message.due_at < _clock.now() - kept and not pauses.state.is_paused(message.queue):
                    store.remove_entry(name, entry)


def _handle_copy(store: Store, adapter: Adapter, message: Envelope) -> None:
    handler = handler_for(message)
    if not isinstance(handler, _CopiedHandler) or (message.run_at and message.run_at > _clock.now()):
        return
    try:
        handler.handle_copy(store, message, adapter)
    except BrokerError as error:
        log.warning("A control message of the paused queue %s is tried again. %s", message.queue, error)


def _store_of_copies(adapter: Adapter) -> Store | None:
    pauses = Pauses.current() if adapter.skips_paused_queues else None
    return pauses.store if pauses else None


def _copies(store: Store, adapter: Adapter) -> str:
    return f"{HELD}control:{digest(store.scoped(backend_name(adapter)))[:8]}"


def _begun(store: Store, adapter: Adapter) -> str:
    return f"{_copies(store, adapter)}:begun"


def _handled(store: Store, adapter: Adapter) -> str:
    return f"{_copies(store, adapter)}:handled"


def _entry(message: Envelope) -> str:
    """A handler may send its message again for later, and that one is another message."""
    due = message.run_at.timestamp() if message.run_at else 0
    return digest(message.queue)[:_QUEUE] + digest(f"{message.id} {due}")
