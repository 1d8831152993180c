"""Enqueuing the ticks of the declared schedules. Any number of processes may do so at once."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import msgspec

from unijob._config.settings import settings
from unijob._enqueue.enqueue import enqueue
from unijob._enqueue.prepared import prepare
from unijob._features.base import digest
from unijob._features.schedules.declaring import AnySchedule, HostSchedule, declared
from unijob._hooks.events import printable
from unijob._middleware import Middleware, Role
from unijob._serialization.envelope import Envelope
from unijob.errors import BrokerError, StoreError
from unijob.store.base import HELD, Store

log = logging.getLogger("unijob")

T = TypeVar("T")

_CLAIM = 15.0  # longer than a send may take
_SOON = 1.0
_AFTER_A_FAILURE = 3.0
_CLOCKS_DIFFER = 60.0
_FORGOTTEN = 90 * 24 * 3600.0
_TIDY_EVERY = 24 * 3600.0
_INDEX = f"{HELD}schedules"


class Ticks(msgspec.Struct):
    timetable: str
    since: float
    """No tick up to here is to run any more."""
    last: float | None = None
    claimed: float | None = None
    """A tick that somebody is sending. If the claim runs out, another sends it."""
    claimed_until: float = 0
    kept_until: float = 0
    """When it is removed, if no scheduler has its schedule any more. With a time to live, it could be evicted."""


def last_tick(schedule: AnySchedule) -> float | None:
    store = settings().require_store("A schedule")
    stored = store.read(_key(store, schedule)) or _unscoped(store, schedule)
    return msgspec.json.decode(stored, type=Ticks).last if stored else None


def is_overdue(schedule: AnySchedule) -> bool:
    """Return whether no scheduler has seen it yet, or one has left a tick for longer than a send may take."""
    store = settings().require_store("A schedule")
    stored = store.read(_key(store, schedule))
    since = msgspec.json.decode(stored, type=Ticks).since if stored else None
    return since is None or schedule.timetable.latest(since, store.now() - 2 * _CLAIM) is not None


class Scheduler:
    def __init__(self) -> None:
        self._store = settings().require_store("A schedule")
        self._looks = dict.fromkeys(declared(), 0.0)
        self._sent: dict[str, float] = {}
        self._looked: dict[str, float] = {}
        self._warned = False
        self._tidies_at = 0.0

    def run(self, stop: threading.Event) -> None:
        while True:
            until_next = self.look() - self._store.now()
            # It never waits for long, since the wall clock may jump.
            if stop.wait(min(max(until_next, 0.01), _SOON)):
                return

    def look(self) -> float:
        """Send what is due, and return when to look again."""
        now = self._store.now()
        if now >= self._tidies_at:
            with suppress(StoreError):  # each schedule logs that below
                self._tidy()
                self._tidies_at = now + _TIDY_EVERY
        # A look that was planned before the clock went back would come too late.
        for name in [name for name, at in self._looks.items() if at <= now or self._looked.get(name, 0) > now + 1]:
            try:
                self._looks[name] = self._advance(declared()[name])
            except Exception as error:
                unexpected = not isinstance(error, StoreError | BrokerError)
                log.error("The schedule %s is held up: %s", printable(name), error, exc_info=unexpected)
                self._looks[name] = self._store.now() + _AFTER_A_FAILURE
        if abs(self._store.skew) > _CLOCKS_DIFFER and not self._warned:
            self._warned = True
            log.warning("This machine's clock is %.0f s off the store's, which schedules go by.", -self._store.skew)
        return min(self._looks.values())

    def _tidy(self) -> None:
        """List the records of our schedules, and remove those of schedules that have long been gone."""
        store = self._store
        store.vet()
        ours = {_key(store, schedule): b"-" for schedule in declared().values()}
        store.add_entries(_INDEX, ours)

        def remove_if_forgotten(old: bytes | None) -> tuple[bytes, float | None, bool]:
            if old and msgspec.json.decode(old, type=Ticks).kept_until >= store.now():
                return old, None, False
            return b"-", 0, True

        for key, _ in store.entries(_INDEX):
            stored = None if key in ours else store.read(key)
            # A record without that time was last written by 0.3.0, and expires by itself.
            is_old = stored and 0 < msgspec.json.decode(stored, type=Ticks).kept_until < store.now()
            if is_old and store.change(key, remove_if_forgotten):
                store.remove_entry(_INDEX, key)

    def _advance(self, schedule: AnySchedule) -> float:
        while True:
            tick, again = self._change(schedule, lambda ticks: self._claim(schedule, ticks))
            self._looked[schedule.name] = self._store.now()
            if tick is None:
                return again
            try:
                send_tick(schedule, tick)
            except Exception:
                with suppress(StoreError):  # so that it is the latest tick that is sent, once that works again
                    self._change(schedule, lambda ticks: setattr(ticks, "claimed", None))
                raise
            self._sent[schedule.name] = tick

    def _claim(self, schedule: AnySchedule, ticks: Ticks) -> tuple[float | None, float]:
        """Note the tick that was just sent, and claim the next. Returns that, or else when to look again."""
        at, timetable = self._store.now(), schedule.timetable
        # Only at the first look, or two releases would take turns.
        if schedule.name not in self._looked and ticks.timetable != str(timetable):
            ticks.timetable, ticks.since = str(timetable), at
        ahead = max(ticks.since, ticks.claimed or 0) - at
        if ahead > _CLOCKS_DIFFER:
            log.warning("The schedule %s last ran by a clock %.0f s fast; it goes on.", printable(schedule.name), ahead)
            ticks.since, ticks.claimed = min(self._looked.get(schedule.name, at), at), None
        if ticks.claimed is not None and ticks.claimed == self._sent.get(schedule.name):
            ticks.since = max(ticks.since, ticks.claimed)
            ticks.last = ticks.claimed
            ticks.claimed = None
        if ticks.claimed is not None and ticks.claimed_until > at:
            return None, min(at + _SOON, timetable.after(at))
        ticks.claimed = ticks.claimed or timetable.latest(ticks.since, at)  # a dead sender's tick comes first
        ticks.claimed_until = at + _CLAIM
        return ticks.claimed, timetable.after(max(ticks.since, at))

    def _change(self, schedule: AnySchedule, function: Callable[[Ticks], T]) -> T:
        def apply(old: bytes | None) -> tuple[bytes, None, T]:
            old, now = old or _unscoped(self._store, schedule), self._store.now()
            ticks = msgspec.json.decode(old, type=Ticks) if old else Ticks(str(schedule.timetable), now)
            value = function(ticks)
            ticks.kept_until = schedule.timetable.after(now) + _FORGOTTEN
            return msgspec.json.encode(ticks), None, value

        return self._store.change(_key(self._store, schedule), apply)


def _key(store: Store, schedule: AnySchedule) -> str:
    return f"schedule:{digest(store.scoped(schedule.name))}"


def _unscoped(store: Store, schedule: AnySchedule) -> bytes | None:
    """Return the record that 0.2.0 wrote, without a scope. A scoped one starts as its copy."""
    return store.read(f"schedule:{digest(schedule.name)}") if store.scope else None


def send_tick(schedule: AnySchedule, tick: float, *, on_request: bool = False) -> Envelope | None:
    """Enqueue a tick under today's options, which may be from after the declaration. Sent twice, it has one id."""
    id = digest(f"{schedule.name} {tick!r}")
    if isinstance(schedule, HostSchedule):
        return schedule.send(id, None if on_request else tick)
    given = schedule.prepared
    return enqueue(
        prepare(given.job, given.using, *given.call, given.context).replace(id=id, arguments=given.arguments)
    )


class Schedules(Middleware):
    @contextmanager
    def in_worker(self, role: Role) -> Iterator[None]:
        if declared() and role.once:
            Scheduler().look()
        if not declared() or role.once or role.stock:
            yield
            return
        stop = threading.Event()
        thread = threading.Thread(target=Scheduler().run, args=[stop], name="unijob-scheduler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(1)  # a tick that it has claimed is sent by another
