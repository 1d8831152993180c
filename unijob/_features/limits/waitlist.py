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
from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.routing import send_again
from unijob._features import control_messages
from unijob._features.limits import semaphore
from unijob._features.limits.semaphore import Promise, Slots, digest
from unijob._serialization.envelope import Envelope
from unijob._timings import timings
from unijob.errors import BrokerError, ConfigurationError, StoreError
from unijob.store import factory
from unijob.store.base import Store

log = logging.getLogger("unijob")

WAKE = "unijob.wake"

_ROUTED = "routed"
_WATCH_MISSED = 60.0
_UNLIMITED = 100  # how many are woken at once, when no limit holds them in this line any more


class Line:
    """A key has one for each backend, queue and `to`, so that no job waits behind one that cannot go on."""

    def __init__(self, store: Store, adapter: Adapter, key: str, name: str, job: str, to: int) -> None:
        self._store, self._adapter, self._key, self._name, self._job, self._to = store, adapter, key, name, job, to

    @staticmethod
    def of(store: Store, adapter: Adapter, key: str, queue: str, job: str, to: int) -> "Line":
        return Line(store, adapter, key, f"{key}:{_home(store, adapter)}:{digest(queue)[:8]}:{to}", job, to)

    def join(self, envelope: Envelope) -> None:
        """If this raises, the job is still the caller's."""
        # An entry of its own each time, so that a late `leave` for an earlier one cannot remove it.
        entry = f"{envelope.priority}{int(envelope.enqueued_at.timestamp() * 1e6):017d}{os.urandom(6).hex()}"
        self._store.join(self._name, entry, settings().keys.seal(envelope).dumps().encode())
        try:
            if not self.pass_on():
                address = self._key, self._name, self._job, self._to
                watch = control_messages.message(
                    WAKE, self._adapter, envelope.queue, timedelta(seconds=timings.wake), address
                )
                self._adapter.resend([watch])
                semaphore.change(self._store, self._key, lambda state: self._watch(state, watch.id))
                self.pass_on()  # only a watched line is known to the others
        except (StoreError, BrokerError):
            with suppress(StoreError):
                self._store.leave(self._name, entry)
            raise

    def pass_on(self, holder: str = "") -> bool:
        """Free that slot, and wake as many jobs as there is room for. Returns whether the line is watched."""

        def reserve(state: Slots) -> tuple[list[tuple[str, str, Envelope]], bool]:
            state.running.pop(holder, None)
            lines = {name: int(name.rpartition(":")[2]) for name in state.watches if self._can_send(name)}
            coming, woken = {each.what for each in state.woken.values()}, []
            heads = [
                (entry, name, to, data)
                for name, to in (lines | {self._name: self._to}).items()
                if to > len(state.running) + len(state.woken)
                for entry, data in self._store.heads(name, to - len(state.running))
            ]
            for entry, name, to, data in sorted(heads):
                if f"{name} {entry}" not in coming and to > len(state.running) + len(state.woken):
                    woken.append((name, entry, envelope := Envelope.loads(data)))
                    state.woken[envelope.id] = Promise(f"{name} {entry}", self._store.now() + timings.lease)
            return woken, self._name in state.watches

        woken, watched = semaphore.change(self._store, self._key, reserve)
        for name, entry, envelope in reversed(woken):
            send_again(self._adapter, envelope, front=True)  # it has been through its queue once
            self._store.leave(name, entry)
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

        return semaphore.change(self._store, self._key, ask)

    def _can_send(self, line: str) -> bool:
        """Whether this worker can reach the backend of that line's jobs."""
        return bool(settings().backends) or line.split(":")[1] in (_home(self._store, self._adapter), _ROUTED)

    def _watch(self, state: Slots, id: str) -> None:
        state.watches[self._name] = Promise(id, self._store.now() + _WATCH_MISSED)


def wake(watch: Envelope, adapter: Adapter) -> None:
    try:
        key, line_name, name, to = msgspec.json.decode(watch.arguments, type=tuple[str, str, str, int])
    except msgspec.DecodeError:
        return
    if job := registry.find(name):
        to = job.options.limit.to if job.options.limit else _UNLIMITED
    try:
        store = factory.required("A limit")
        if line_name.split(":")[1:2] != [_home(store, adapter)]:  # from other settings, under which the key may differ
            to = _UNLIMITED
        line = Line(store, adapter, key, line_name, name, to)
        line.pass_on()
        if not line.still_watched_by(watch.id):
            return
    except (StoreError, ConfigurationError) as error:
        log.warning("Jobs that wait for the limit of %s cannot be woken yet. %s", job.name if job else "a job", error)
    adapter.resend([watch.replace(run_at=_clock.now() + timedelta(seconds=timings.wake))])


def _home(store: Store, adapter: Adapter) -> str:
    return _ROUTED if settings().backends else digest(store.scoped(adapter.name))[:8]
