"""Jobs that wait in the store, for a limit, a rate or the end of a pause, and how they are sent back.

A job that joins a waitlist has its message acknowledged, so its entry is its only copy until the broker has confirmed
it again. A job that the broker refuses is backed off, so that it holds up no other.
"""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.routing import send_again
from unijob._execute.execute import settle
from unijob._features.unfinished import unfinished
from unijob._job.outcome import Outcome
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure, Parked
from unijob._timings import timings
from unijob.errors import BrokerError, SendRefused, StoreError, UnreadableMessage
from unijob.store.base import Store

log = logging.getLogger("unijob")

# An entry is one character, a time in microseconds, and a random part. For a job in line, those are its priority and
# when it was enqueued. For one that is backed off, they are this letter and when it is to be tried again.
_BACKED_OFF = "r"
_SAME_MICROSECOND = 10
_NO_ANSWER = 1.0  # a send that takes this long to fail has met an outage


@dataclass
class Waiter:
    """One job in a waitlist."""

    waitlist: "Waitlist"
    entry: str
    payload: bytes
    envelope: Envelope | None
    """What is to be sent, so its sender may replace it. It is None if the payload cannot be read."""


class Waitlist:
    """An ordered map in which jobs wait by priority, and then by age."""

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name

    def join(self, envelope: Envelope) -> None:
        """If this raises, the job is still the caller's."""
        entry = _unique(_place_of(envelope))
        try:
            self.store.add_entry(self.name, entry, settings().keys.seal(envelope).dumps().encode())
        except StoreError:
            self.remove(entry)  # a write that got no answer may have been made
            raise

    def heads(self, most: int) -> list[Waiter]:
        """Return the jobs that are next, without those that are backed off or already sent."""
        removing = unfinished.get().writes
        found = self.store.first_entries(self.name, most + len(removing))
        waiters = []
        for entry, payload in found:
            if not entry.startswith(_BACKED_OFF) and (self.store, self.name, entry) not in removing:
                waiters.append(Waiter(self, entry, payload, _read(payload)))
        return waiters[:most]

    def is_empty(self) -> bool:
        return not self.store.first_entries(self.name, 1)

    def holds(self, envelope: Envelope) -> bool:
        """Return whether that job waits here. It is found by its priority, its age and its id."""
        in_line = self.store.first_entries(self.name, _SAME_MICROSECOND, _place_of(envelope))
        for _, payload in [*in_line, *self.store.first_entries(self.name, _SAME_MICROSECOND, _BACKED_OFF)]:
            found = _read(payload)
            if found and found.id == envelope.id:
                return True
        return False

    def remove(self, entry: str) -> None:
        """Remove a job that has been sent. While the store is down, that is tried again in the background."""
        unfinished.get().write((self.store, self.name, entry), partial(self.store.remove_entry, self.name, entry))

    def back_off(self, waiter: Waiter) -> None:
        again = f"{_BACKED_OFF}{_microseconds(self.store.now() + timings.lease)}"
        self.store.add_entry(self.name, _unique(again), waiter.payload)
        self.remove(waiter.entry)

    def restore(self) -> None:
        """Put the jobs that have been backed off for long enough back in their places."""
        until = f"{_BACKED_OFF}{_microseconds(self.store.now())}"
        for entry, payload in self.store.entries(self.name, _BACKED_OFF, until, page=20):
            envelope = _read(payload)
            place = _place_of(envelope) if envelope else f"0{_microseconds(0)}"
            # The random part stays, so that two processes which do this at once make one entry.
            self.store.add_entries(self.name, {place + entry[len(place) :]: payload})
            self.remove(entry)


def send_back(
    adapter: Adapter,
    queue: str,
    waiters: Sequence[Waiter],
    *,
    front: bool = False,
    may_park: bool = False,
    before_each: Callable[[], None] = lambda: None,
) -> tuple[list[Waiter], BrokerError | None]:
    """Send these jobs in their order, and remove each from its waitlist once the broker has confirmed it.

    Returns those that are not on their way, and the broker's error if that is because of an outage. Then they keep
    their places. With `may_park`, a job that the broker will never take is parked; otherwise it is only backed off.
    """
    unsent: list[Waiter] = []
    suspects: list[tuple[Waiter, BrokerError]] = []  # whose fault it was shows when the next one is sent
    for position, waiter in enumerate(waiters):
        before_each()
        began = time.monotonic()
        try:
            if waiter.envelope:
                send_again(adapter, waiter.envelope, front=front)
            else:
                _park_unreadable(adapter, queue, waiter.payload)
                unsent.append(waiter)
        except Exception as error:
            unsent.append(waiter)
            if isinstance(error, SendRefused) or not isinstance(error, BrokerError):
                _set_refused_aside(adapter, waiter, error, may_park)
                continue
            suspects.append((waiter, error))
            if time.monotonic() - began > _NO_ANSWER:
                unsent += waiters[position + 1 :]
                break
        else:
            waiter.waitlist.remove(waiter.entry)
            for suspect, its_error in suspects:
                _set_refused_aside(adapter, suspect, its_error, may_park)
            suspects.clear()
    return unsent, suspects[-1][1] if suspects else None


def _set_refused_aside(adapter: Adapter, waiter: Waiter, error: Exception, may_park: bool) -> None:
    envelope = waiter.envelope
    for_good = isinstance(error, SendRefused) and error.for_good
    # Only a process that has the job can tell its result and its hooks.
    if for_good and may_park and envelope and registry.find(envelope.job):
        outcome = settle(adapter, envelope, lambda job, opened, _: Outcome.of("parked", opened, error), starts=False)
        if not outcome.unsettled:
            waiter.waitlist.remove(waiter.entry)
            return
    name = f"{envelope.job}[{envelope.id}]" if envelope else "A message"
    log.warning("%s cannot leave the store yet, and is tried again later. %s", name, Failure.of(error))
    waiter.waitlist.back_off(waiter)


def _park_unreadable(adapter: Adapter, queue: str, payload: bytes) -> None:
    try:
        Envelope.loads(payload)
    except UnreadableMessage as error:
        adapter.park(Parked.unreadable(payload, queue, str(error)))


def _read(payload: bytes) -> Envelope | None:
    with suppress(UnreadableMessage):
        return Envelope.loads(payload)
    return None


def is_entry_of(entry: str, envelope: Envelope) -> bool:
    return entry.startswith(_place_of(envelope))


def _place_of(envelope: Envelope) -> str:
    return f"{envelope.priority}{_microseconds(envelope.enqueued_at.timestamp())}"


def _microseconds(at: float) -> str:
    return f"{int(at * 1e6):017d}"


def _unique(place: str) -> str:
    """An entry is new each time that a job joins, so that a late removal of its last one misses it."""
    return place + os.urandom(6).hex()
