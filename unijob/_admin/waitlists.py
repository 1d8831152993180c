"""Reading the jobs that wait in the store."""

from collections.abc import Iterator
from contextlib import suppress

from unijob._adapter.base import Adapter
from unijob._adapter.waiting import Waiting
from unijob._config.settings import settings
from unijob._features.pause.aside import backend_of
from unijob._features.pause.pauses import Pauses, State
from unijob._serialization.envelope import PRIORITIES, Envelope
from unijob.errors import UnreadableMessage
from unijob.store.base import Store


def pause_state() -> State:
    pauses = Pauses.current()
    return pauses.read() if pauses else State()


def set_aside(adapter: Adapter, state: State) -> dict[str, str]:
    """Return, by queue, the names of the waitlists that hold this backend's paused jobs."""
    return {each.queue: name for name, each in state.aside.items() if settings().named(backend_of(each)) is adapter}


def waiting_in(store: Store, waitlist: str, queue: str = "") -> Iterator[Waiting]:
    return (Waiting(queue, payload) for _, payload in store.entries(waitlist, page=50))


def heads_of(store: Store, waitlist: str, queue: str) -> list[Waiting]:
    """Return the oldest job of each priority. An entry starts with its job's priority."""
    firsts = (store.first_entries(waitlist, 1, str(priority)) for priority in PRIORITIES)
    return [Waiting(queue, payload) for first in firsts for _, payload in first]


def envelope_of(waiting: Waiting) -> Envelope | None:
    """Return None for a host's own task, which only its backend's decoder could read, and that may be pickle."""
    if callable(waiting.content):
        return None
    with suppress(UnreadableMessage):
        return Envelope.loads(waiting.content)
    return None
