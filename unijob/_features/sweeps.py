"""Keeping the appointments of the waitlists of limits and rates. `gates/agenda.py` says why they have them."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import msgspec

from unijob._adapter.base import Adapter
from unijob._config.settings import settings
from unijob._features.base import later
from unijob._features.gates.agenda import SWEEP, Agenda, Appointment
from unijob._features.limits.semaphore import Semaphore
from unijob._features.pause.pauses import Pauses
from unijob._features.rates.pacer import Pacer
from unijob._middleware import Middleware, Role
from unijob._serialization.envelope import Envelope
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import ConfigurationError, StoreError
from unijob.store.base import Store

log = logging.getLogger("unijob")

# 0.3.0 kept one of these on the broker for each waitlist.
WAKE = "unijob.wake"
PACE = "unijob.pace"

_SWEEP_FOR = 0.5  # seconds, after which a sweep lets the queue's jobs have its worker
_WHILE_PAUSED = 60.0  # there is nothing to do, and the resume sends a sweep of its own


def sweep(message: Envelope, adapter: Adapter) -> None:
    try:
        [owner], _ = msgspec.json.decode(message.arguments, type=tuple[tuple[str], dict[str, str]])
    except msgspec.DecodeError:
        return
    try:
        agenda = Agenda(_store(), adapter, message.queue, owner)
        wait: float | None = None
        if Pauses.of(agenda.store).read().is_paused(message.queue):
            wait = _WHILE_PAUSED
        elif not _keep_appointments(agenda):
            wait = 0
        if agenda.expects(message.id):
            agenda.send_next_sweep(wait=wait)
    except (StoreError, ConfigurationError) as error:
        _try_later(message, adapter, error)


def look_after_resumed(store: Store, adapter: Adapter, is_resumed: Callable[[str], bool], seconds: float) -> None:
    """Send on the jobs that only a pause has held in their waitlists, for about so long. The sweep does the rest."""
    give_up = time.monotonic() + seconds
    for agenda in Agenda.all(store, adapter):
        if not is_resumed(agenda.queue):
            continue
        for _, appointment in agenda.appointments(only_due=False):
            if time.monotonic() > give_up:
                break
            _gate_at(agenda, appointment).look_after(in_sweep=False)
        agenda.keep_swept()


def _keep_appointments(agenda: Agenda) -> bool:
    """Keep those that are due, and return whether there was time for them all.

    After a move or a change of settings, the backend has a new agenda. A look at each waitlist books it into that.
    """
    give_up = time.monotonic() + _SWEEP_FOR
    is_current = agenda.name == Agenda(agenda.store, agenda.adapter, agenda.queue).name
    for entry, appointment in agenda.appointments(only_due=is_current):
        if time.monotonic() > give_up:
            return False
        _gate_at(agenda, appointment).look_after(in_sweep=True)
        agenda.store.remove_entry(agenda.name, entry)
    return True


def _gate_at(agenda: Agenda, appointment: Appointment) -> Semaphore | Pacer:
    if appointment.kind == "limit":
        return Semaphore.at(agenda.store, agenda.adapter, agenda.queue, appointment)
    return Pacer.at(agenda.store, agenda.adapter, agenda.queue, appointment)


def _take_over(message: Envelope, adapter: Adapter) -> None:
    """Give the waitlist of one of 0.3.0's messages an appointment in its place."""
    try:
        if message.job == WAKE:
            key, waitlist, job, to = msgspec.json.decode(message.arguments, type=tuple[str, str, str, int])
            appointment = Appointment("limit", key, waitlist, job, to)
        else:
            key, waitlist, job, interval, burst = msgspec.json.decode(
                message.arguments, type=tuple[str, str, str, float, int]
            )
            appointment = Appointment("rate", key, waitlist, job, burst, interval)
    except msgspec.DecodeError:
        return
    try:
        _gate_at(Agenda(_store(), adapter, message.queue), appointment).look_after(in_sweep=True)
    except (StoreError, ConfigurationError) as error:
        _try_later(message, adapter, error)


def _store() -> Store:
    return settings().require_store("A limit or a rate")


def _try_later(message: Envelope, adapter: Adapter, error: Exception) -> None:
    log.warning("The blocked jobs of the queue %s cannot be looked after yet. %s", message.queue, error)
    adapter.resend([later(message, timings.wake)])


def replace_lost_sweeps(pauses: Pauses, role: Role) -> None:
    """A purge of the broker takes the sweep with it, and perhaps no new job will come to notice that."""
    assert role.adapter
    if pauses.why_unknown() or not pauses.store.exists():
        return
    served = role.serving.queues
    for agenda in Agenda.all(pauses.store, role.adapter, only_missed=True):
        if (served is None or agenda.queue in served) and not pauses.state.is_paused(agenda.queue):
            agenda.keep_swept()


class Sweeps(Middleware):
    control_messages = {SWEEP: sweep, WAKE: _take_over, PACE: _take_over}

    def in_worker(self, role: Role) -> AbstractContextManager[object]:
        running = ExitStack()
        pauses = Pauses.current()
        if role.adapter and pauses:
            looking = Periodic("Looking for lost sweeps", partial(replace_lost_sweeps, pauses, role), timings.wake)
            running.callback(looking.start().stop, 1)
        return running
