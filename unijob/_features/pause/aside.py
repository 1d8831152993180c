"""Setting a paused queue's jobs aside in the store, and sending them back in their order.

A stock worker cannot leave a job on its queue, since the host's own tasks stand behind it. After the resume, the jobs
that are still on the broker are younger than those in the store. So they are set aside too, until the first of those
that were sent back has reached a worker.
"""

import time
from contextlib import suppress

from unijob._adapter.base import Adapter
from unijob._config.settings import settings
from unijob._enqueue.routing import send_again
from unijob._features.base import backend_name, digest, join_waitlist
from unijob._features.pause.pauses import Aside, Pauses, State
from unijob._job.options import DEFAULT_BACKEND
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import StoreError, UnreadableMessage
from unijob.store.base import HELD
from unijob.store.lock import Lock

_AT_ONCE = 100
_FORGOTTEN = 3600.0


def waitlist_of(pauses: Pauses, adapter: Adapter, queue: str) -> str:
    return f"{HELD}paused:{digest(pauses.store.scoped(f'{backend_name(adapter)} {queue}'))}"


def set_aside(pauses: Pauses, adapter: Adapter, envelope: Envelope) -> None:
    """If this raises, the job is still the caller's."""
    name, queue = waitlist_of(pauses, adapter, envelope.queue), envelope.queue
    known = pauses.state.aside.get(name)
    if not known or (known.caught_up_at and pauses.state.is_paused(queue)):
        pauses.change(lambda state: state.aside.update({name: Aside(backend_name(adapter), queue)}))
    join_waitlist(pauses.store, name, envelope.replace(returned=False))


def note_return(pauses: Pauses, name: str) -> None:
    def catch_up(state: State) -> None:
        if (aside := state.aside.get(name)) and not state.is_paused(aside.queue):
            aside.caught_up_at = aside.caught_up_at or time.time()

    if not pauses.store.first_entries(name, 1):
        pauses.change(catch_up)


def send_back(pauses: Pauses, seconds: float) -> None:
    """Send the jobs of the queues that are resumed, for about so long. One process at a time does."""
    give_up, store = time.monotonic() + seconds, pauses.store
    for name, aside in list(pauses.state.aside.items()):
        if pauses.state.is_paused(aside.queue):
            continue
        if not store.first_entries(name, 1):
            if aside.caught_up_at and time.time() > aside.caught_up_at + _FORGOTTEN:
                pauses.change(lambda state, name=name, aside=aside: _forget(state, name, aside))  # type: ignore[misc]
        elif (lock := Lock(store, name)).renew():
            try:
                while time.monotonic() < give_up and (waiting := store.first_entries(name, _AT_ONCE)):
                    for entry, payload in waiting:
                        lock.check()
                        _send(aside, payload)
                        store.remove_entry(name, entry)
            finally:
                with suppress(StoreError):
                    lock.release()


def backend_of(aside: Aside) -> str:
    """A backend may have been renamed since, as at the end of a move."""
    return aside.backend if aside.backend in settings().names else DEFAULT_BACKEND


def _send(aside: Aside, payload: bytes) -> None:
    adapter = settings().named(backend_of(aside))
    try:
        send_again(adapter, Envelope.loads(payload).replace(returned=True))
    except UnreadableMessage as error:
        adapter.park(Parked.unreadable(payload, aside.queue, str(error)))


def _forget(state: State, name: str, aside: Aside) -> None:
    if state.aside.get(name) == aside:
        del state.aside[name]
