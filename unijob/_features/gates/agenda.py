"""When each waitlist of a queue next needs a look, and the one message that comes to take it.

Jobs leave a waitlist because other jobs end or arrive. A killed worker or a lost message breaks that chain, so each
waitlist has an appointment for when that would show. One delayed control message for each queue, the sweep, keeps
them. It needs no thread, and so works on any stock worker.
"""

from collections.abc import Iterator
from typing import Literal

import msgspec

from unijob._adapter.base import Adapter
from unijob._features.base import backend_name, control_message, digest, home
from unijob._timings import timings
from unijob.store.base import HELD, Store

SWEEP = "unijob.sweep"

_LONGEST_PATIENCE = 3600.0


class Appointment(msgspec.Struct):
    """What it takes to look after a waitlist, even in a process that has not loaded its jobs."""

    kind: Literal["limit", "rate"]
    key: str
    waitlist: str
    job: str
    size: int
    """A limit's `to`, or a rate's `burst`."""
    interval: float = 0


class ExpectedSweep(msgspec.Struct):
    id: str = ""
    at: float = 0
    missed_at: float = 0
    """When it counts as lost, as after a purge of the broker."""
    misses: int = 0
    """How many in a row have not come. Each doubles the wait for the next, or an unserved queue would fill up."""


class Agenda:
    """The appointments of one queue on one backend."""

    def __init__(self, store: Store, adapter: Adapter, queue: str, owner: str = "") -> None:
        """`owner` stands for the backend. It is given for an agenda that was made under other settings."""
        self.store, self.adapter, self.queue = store, adapter, queue
        self.owner = owner or _owner(store, adapter)
        self._index = f"{HELD}sweeps:{self.owner}"
        self._key = f"sweep:{digest(f'{self.owner} {queue}')}"
        self.name = f"{HELD}{self._key}"

    @staticmethod
    def all(store: Store, adapter: Adapter, *, only_missed: bool = False) -> Iterator["Agenda"]:
        """Yield the agendas that have a sweep. They are indexed by when it counts as lost."""
        until = _stamp(store.now()) if only_missed else "~"
        for entry, queue in list(store.entries(f"{HELD}sweeps:{_owner(store, adapter)}", until=until)):
            agenda = Agenda(store, adapter, queue.decode())
            if entry != agenda._index_entry(agenda._expected()) and entry < _stamp(store.now()):
                agenda.keep_swept()  # its sender died on the way
                store.remove_entry(agenda._index, entry)
                expected = agenda._expected()
                if entry == agenda._index_entry(expected):  # its sender was only slow
                    agenda._add_to_index(expected)
            yield agenda

    def book(self, at: float, appointment: Appointment) -> str:
        """Add an appointment, see that a sweep comes for it, and return its entry."""
        entry = _stamp(at) + digest(appointment.waitlist)[:16]
        self.store.add_entries(self.name, {entry: msgspec.json.encode(appointment)})
        self.keep_swept()
        return entry

    def appointments(self, *, only_due: bool) -> Iterator[tuple[str, Appointment]]:
        until = _stamp(self.store.now() + 0.001) if only_due else "~"
        for entry, data in self.store.entries(self.name, until=until, page=20):
            yield entry, msgspec.json.decode(data, type=Appointment)

    def keep_swept(self) -> None:
        """Send a sweep, unless none is needed or one will come in time."""
        expected, at, now = self._expected(), self._next_sweep(), self.store.now()
        if at is None:
            if expected.id and expected.missed_at < now:
                self._end(expected)
        elif expected.id and expected.missed_at < now:
            self._send(now, expected, expected.misses + 1)
        elif not expected.id or expected.at > at + timings.wake:
            self._send(at, expected, 0)

    def expects(self, id: str) -> bool:
        """Return whether that sweep is to have a successor. One that was replaced is not."""
        expected = self._expected()
        return expected.id in (id, "") or expected.missed_at < self.store.now()

    def send_next_sweep(self, *, wait: float | None = None) -> None:
        """Without `wait`, it comes for the next appointment."""
        expected, at = self._expected(), self._next_sweep()
        if at is None:
            self._end(expected)
        else:
            self._send(at if wait is None else self.store.now() + wait, expected, 0)

    def _next_sweep(self) -> float | None:
        """Near an appointment it comes at short intervals, so that it is soon gone when the waitlists have emptied."""
        first = self.store.first_entries(self.name, 1)
        if not first:
            return None
        due, soon = time_of(first[0][0]), self.store.now() + timings.wake
        return soon if due < soon + timings.lease else due

    def _send(self, at: float, old: ExpectedSweep, misses: int) -> None:
        wait = max(at - self.store.now(), 0)
        message = control_message(SWEEP, self.adapter, self.queue, wait, ([self.owner], {}))
        patience = min(timings.wake * 2 ** min(misses + 1, 20), _LONGEST_PATIENCE)
        expected = ExpectedSweep(message.id, at, at + patience, misses)
        self._replace(old, expected)  # first, since it may arrive at once
        try:
            self.adapter.resend([message])
        except Exception:
            # It counts as lost from now on, so that a worker or the next blocked job sends another.
            # It is no miss, since it cannot fill the queue, and a long refusal would add up to an hour's patience.
            lost = ExpectedSweep(message.id, at, self.store.now() - 1, old.misses)
            self._replace(expected, lost)
            self._add_to_index(lost)  # its entry was overdue from the start, so `all` may have taken it for a stray one
            raise

    def _end(self, old: ExpectedSweep) -> None:
        self._replace(old, ExpectedSweep())
        if self._next_sweep() is not None:  # somebody has booked since, and relied on the old sweep
            self.keep_swept()

    def _replace(self, old: ExpectedSweep, new: ExpectedSweep) -> None:
        if new.id:
            self._add_to_index(new)
        self.store.change(self._key, lambda stored: (msgspec.json.encode(new), None if new.id else 0, None))
        if old.id and self._index_entry(old) != self._index_entry(new):
            self.store.remove_entry(self._index, self._index_entry(old))

    def _add_to_index(self, expected: ExpectedSweep) -> None:
        self.store.add_entries(self._index, {self._index_entry(expected): self.queue.encode()})

    def _expected(self) -> ExpectedSweep:
        return msgspec.json.decode(self.store.read(self._key) or b"{}", type=ExpectedSweep)

    def _index_entry(self, expected: ExpectedSweep) -> str:
        return _stamp(expected.missed_at) + digest(self.queue)[:16]


def time_of(entry: str) -> float:
    return int(entry[:15]) / 1000


def _stamp(at: float) -> str:
    return f"{int(at * 1000):015d}"


def _owner(store: Store, adapter: Adapter) -> str:
    return digest(f"{store.scope} {home(store, adapter)} {backend_name(adapter)}")[:16]
