"""Jobs that wait for a slot.

A job that finds no slot joins its key's waitlist in the store, and its message is acknowledged. Whoever frees a slot
sends the first of those back to the broker, with that slot kept for it. A killed worker frees nothing, so while jobs
wait, one delayed message keeps coming back to look. That needs no thread, and so works on stock workers.
"""

import logging
from contextlib import suppress

import msgspec

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.routing import send_again
from unijob._features.base import ROUTED, control_message, digest, home, join_waitlist, later
from unijob._features.limits import semaphore
from unijob._features.limits.semaphore import Promise, Semaphore
from unijob._serialization.envelope import Envelope
from unijob._timings import timings
from unijob.errors import BrokerError, ConfigurationError, StoreError
from unijob.store.base import Store

log = logging.getLogger("unijob")

WAKE = "unijob.wake"

_WATCH_MISSED = 60.0
_UNLIMITED = 100  # how many are woken at once, when no limit holds them in this waitlist any more


class Waitlist:
    """A key has one for each backend, queue and `to`, so that no job waits behind one that cannot go on."""

    def __init__(self, store: Store, adapter: Adapter, key: str, name: str, job: str, to: int) -> None:
        self._store, self._adapter, self._key, self._name, self._job, self._to = store, adapter, key, name, job, to

    @staticmethod
    def of(store: Store, adapter: Adapter, key: str, queue: str, job: str, to: int) -> "Waitlist":
        return Waitlist(store, adapter, key, f"{key}:{home(store, adapter)}:{digest(queue)[:8]}:{to}", job, to)

    def join(self, envelope: Envelope) -> None:
        """If this raises, the job is still the caller's."""
        entry = join_waitlist(self._store, self._name, envelope)
        try:
            if not self.pass_on():
                address = self._key, self._name, self._job, self._to
                watch = control_message(WAKE, self._adapter, envelope.queue, timings.wake, address)
                self._adapter.resend([watch])
                semaphore.change(self._store, self._key, lambda state: self._watch(state, watch.id))
                self.pass_on()  # only a watched waitlist is known to the others
        except (StoreError, BrokerError):
            with suppress(StoreError):
                self._store.remove_entry(self._name, entry)
            raise

    def pass_on(self, holder: str = "") -> bool:
        """Free that slot, and wake as many jobs as there is room for. Returns whether the waitlist is watched."""

        def reserve(state: Semaphore) -> tuple[list[tuple[str, str, Envelope]], bool]:
            state.running.pop(holder, None)
            waitlists = {name: int(name.rpartition(":")[2]) for name in state.watches if self._can_send(name)}
            coming, woken = {each.what for each in state.woken.values()}, []
            heads = [
                (entry, name, to, data)
                for name, to in (waitlists | {self._name: self._to}).items()
                if to > len(state.running) + len(state.woken)
                for entry, data in self._store.first_entries(name, to - len(state.running))
            ]
            for entry, name, to, data in sorted(heads):
                if f"{name} {entry}" not in coming and to > len(state.running) + len(state.woken):
                    woken.append((name, entry, envelope := Envelope.loads(data)))
                    state.woken[envelope.id] = Promise(f"{name} {entry}", self._store.now() + timings.lease)
            return woken, self._name in state.watches

        woken, watched = semaphore.change(self._store, self._key, reserve)
        for name, entry, envelope in reversed(woken):
            send_again(self._adapter, envelope, front=True)  # it has been through its queue once
            self._store.remove_entry(name, entry)
        return watched

    def still_watched_by(self, id: str) -> bool:
        def ask(state: Semaphore) -> bool:
            if self._name in state.watches and state.watches[self._name].what != id:
                return False
            if waiting := bool(self._store.first_entries(self._name, 1)):
                self._watch(state, id)
            else:
                state.watches.pop(self._name, None)
            return waiting

        return semaphore.change(self._store, self._key, ask)

    def _can_send(self, waitlist: str) -> bool:
        """Whether this worker can reach the backend of that waitlist's jobs."""
        return bool(settings().backends) or waitlist.split(":")[1] in (home(self._store, self._adapter), ROUTED)

    def _watch(self, state: Semaphore, id: str) -> None:
        state.watches[self._name] = Promise(id, self._store.now() + _WATCH_MISSED)


def wake(watch: Envelope, adapter: Adapter) -> None:
    try:
        key, waitlist_name, name, to = msgspec.json.decode(watch.arguments, type=tuple[str, str, str, int])
    except msgspec.DecodeError:
        return
    if job := registry.find(name):
        to = job.options.limit.to if job.options.limit else _UNLIMITED
    try:
        store = settings().require_store("A limit")
        # It may be from other settings, under which the key differs.
        if waitlist_name.split(":")[1:2] != [home(store, adapter)]:
            to = _UNLIMITED
        waitlist = Waitlist(store, adapter, key, waitlist_name, name, to)
        waitlist.pass_on()
        if not waitlist.still_watched_by(watch.id):
            return
    except (StoreError, ConfigurationError) as error:
        log.warning("Jobs that wait for the limit of %s cannot be woken yet. %s", job.name if job else "a job", error)
    adapter.resend([later(watch, timings.wake)])
