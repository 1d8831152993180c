"""Setting a paused queue's jobs aside in the store, and sending them back in their order.

A stock worker cannot leave a job on its queue, since the host's own tasks stand behind it. After the resume, the jobs
that are still on the broker are younger than those in the store. So they are set aside too, until the first of those
that were sent back has reached a worker.
"""

import time
from functools import partial

from unijob._adapter.base import Adapter
from unijob._config.settings import settings
from unijob._features.base import backend_name, digest
from unijob._features.pause.pauses import Aside, Pauses, State
from unijob._features.waitlist import Waitlist, send_back
from unijob._job.options import DEFAULT_BACKEND
from unijob._serialization.envelope import Envelope
from unijob.store.base import HELD
from unijob.store.lock import Lock

_AT_ONCE = 20
# A worker may add to a waitlist for a while after it has emptied, so it is remembered for so long.
_REMEMBERED = 3600.0


def waitlist_of(pauses: Pauses, adapter: Adapter, queue: str) -> str:
    return f"{HELD}paused:{digest(pauses.store.scoped(f'{backend_name(adapter)} {queue}'))}"


def set_aside(pauses: Pauses, adapter: Adapter, envelope: Envelope) -> None:
    """If this raises, the job is still the caller's."""
    name, queue = waitlist_of(pauses, adapter, envelope.queue), envelope.queue
    known = pauses.state.aside.get(name)
    if not known or (known.caught_up_at and pauses.state.is_paused(queue)):
        pauses.change(lambda state: state.aside.update({name: Aside(backend_name(adapter), queue)}))
    Waitlist(pauses.store, name).join(envelope.replace(returned=False))


def note_return(pauses: Pauses, name: str) -> None:
    """Note that a job which was sent back has reached a worker."""

    def catch_up(state: State) -> None:
        aside = state.aside.get(name)
        if aside and not aside.caught_up_at and not state.is_paused(aside.queue):
            aside.caught_up_at = time.time()

    if not Waitlist(pauses.store, name).heads(1):
        pauses.change(catch_up)


def send_all_back(pauses: Pauses, seconds: float) -> None:
    """Send back the jobs of every queue that is resumed, for about so long."""
    give_up = time.monotonic() + seconds
    for name in list(pauses.state.aside):
        if time.monotonic() < give_up:
            send_one_back(pauses, name, give_up - time.monotonic())


def send_one_back(pauses: Pauses, name: str, seconds: float) -> bool:
    """Send back a waitlist's jobs for about so long, unless its queue is paused or another process is at it.

    Returns whether it was found empty.
    """
    aside, waitlist = pauses.state.aside.get(name), Waitlist(pauses.store, name)
    if not aside or pauses.state.is_paused(aside.queue):
        return False
    if waitlist.is_empty():
        if aside.caught_up_at and time.time() > aside.caught_up_at + _REMEMBERED:
            pauses.change(partial(_forget, name, aside))
        return True
    give_up, adapter = time.monotonic() + seconds, settings().named(backend_of(aside))
    with Lock(pauses.store, name).if_free() as lock:
        if not lock:
            return False
        waitlist.restore()
        while time.monotonic() < give_up and (waiters := waitlist.heads(_AT_ONCE)):
            for waiter in waiters:
                if waiter.envelope:
                    waiter.envelope = waiter.envelope.replace(returned=True)
            _, outage = send_back(adapter, aside.queue, waiters, may_park=True, before_each=lock.check)
            if outage:
                raise outage
    return False


def backend_of(aside: Aside) -> str:
    """A backend may have been renamed since, as at the end of a move."""
    return aside.backend if aside.backend in settings().names else DEFAULT_BACKEND


def _forget(name: str, aside: Aside, state: State) -> None:
    if state.aside.get(name) == aside:
        del state.aside[name]
