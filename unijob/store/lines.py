"""Jobs that wait for a slot.

A job that finds no slot joins its key's line in the store, and its message is acknowledged. Whoever frees a slot
sends the first of the line back to the broker, with that slot kept for it. A killed worker frees nothing, so while a
line has jobs, one delayed message keeps coming back to look. That needs no thread, and so works on stock workers.
"""

import logging
import os
from contextlib import suppress
from datetime import timedelta

import msgspec

from unijob import _clock
from unijob._config import registry
from unijob._config.settings import settings
from unijob._run import chores
from unijob._seam.base import Adapter
from unijob._send.routing import send_again
from unijob._wire.envelope import Envelope
from unijob.errors import BrokerError, ConfigurationError, StoreError
from unijob.store import choosing, slots
from unijob.store.base import Store
from unijob.store.slots import LEASE, Promise, Slots, now

log = logging.getLogger("unijob")

WAKE = "unijob.wake"

_WATCH_EVERY = timedelta(seconds=4)
_WATCH_MISSED = 60.0
_UNLIMITED = 100  # how many are woken at once, when their job has lost its limit


class Line:
    def __init__(self, store: Store, adapter: Adapter, key: str, home: str, job: str, to: int) -> None:
        self._store, self._adapter, self._key, self._to = store, adapter, key, to
        self._name = f"{key}:{home}"
        self._address = key, home, job, to

    def join(self, envelope: Envelope) -> None:
        """If this raises, the job is still the caller's."""
        # An entry of its own each time, so that a late `leave` for an earlier one cannot remove it.
        entry = f"{envelope.priority}{int(envelope.enqueued_at.timestamp() * 1e6):017d}{os.urandom(6).hex()}"
        self._store.join(self._name, entry, settings().keys.seal(envelope).dumps().encode())
        try:
            if not self.pass_on():
                watch = chores.message(WAKE, self._adapter, envelope.queue, _WATCH_EVERY, self._address)
                self._adapter.send([watch])
                slots.change(self._store, self._key, lambda state: self._watch(state, watch.id))
        except (StoreError, BrokerError):
            with suppress(StoreError):
                self.leave(entry)
            raise

    def leave(self, entry: str) -> None:
        self._store.leave(self._name, entry)

    def pass_on(self, holder: str = "") -> bool:
        """Free that slot, and wake as many jobs as there is room for. Returns whether the line is watched."""

        def reserve(state: Slots) -> tuple[list[tuple[str, Envelope]], bool]:
            state.running.pop(holder, None)
            room, coming = (
                self._to - len(state.running) - len(state.woken),
                {each.what for each in state.woken.values()},
            )
            heads = self._store.heads(self._name, room + len(coming)) if room > 0 else []
            woken = [(entry, Envelope.loads(data)) for entry, data in heads if entry not in coming][:room]
            state.woken |= {envelope.id: Promise(entry, now() + LEASE) for entry, envelope in woken}
            return woken, self._name in state.watches

        woken, watched = slots.change(self._store, self._key, reserve)
        for entry, envelope in woken:
            send_again(self._adapter, envelope)
            self.leave(entry)
        return watched

    def still_watched_by(self, id: str) -> bool:
        def ask(state: Slots) -> bool:
            if self._name in state.watches and state.watches[self._name].what != id:
                return False
            if waiting := bool(self._store.heads(self._name, 1)):
                self._watch(state, id)
            else:
                state.watches.pop(self._name, None)
            return waiting

        return slots.change(self._store, self._key, ask)

    def _watch(self, state: Slots, id: str) -> None:
        state.watches[self._name] = Promise(id, now() + _WATCH_MISSED)


def wake(watch: Envelope, adapter: Adapter) -> None:
    try:
        key, home, name, to = msgspec.json.decode(watch.arguments, type=tuple[str, str, str, int])
    except msgspec.DecodeError:
        return
    if job := registry.find(name):
        to = job.options.limit.to if job.options.limit else _UNLIMITED
    try:
        line = Line(choosing.required("A limit"), adapter, key, home, name, to)
        line.pass_on()
        if not line.still_watched_by(watch.id):
            return
    except (StoreError, ConfigurationError) as error:
        log.warning("Jobs that wait for the limit of %s cannot be woken yet. %s", job.name if job else "a job", error)
    adapter.send([watch.replace(run_at=_clock.now() + _WATCH_EVERY)])
