"""What the store knows of the calls of one job with one key, and which of them replaces which."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from unijob._config.registry import Declaration
from unijob._features.base import digest
from unijob._features.cancel.requests import is_cancelled
from unijob._serialization.envelope import Envelope
from unijob.store.base import Store

T = TypeVar("T")

_KEPT_WHILE_WAITING = 365 * 86_400.0  # and not for ever, since the end of a call that is purged is never noted
_KEPT_ONCE_ENDED = 86_400.0  # an earlier call may still come from an outbox
_LOST_AFTER = 3600.0  # a job that its backend has lost must not stand in for all later ones
_MOST_EARLIER = 8  # if more calls than this are cancelled, the ones before them all run
_SENT_AT_ONCE = 0.25


class NumberedCall(msgspec.Struct, omit_defaults=True):
    number: int
    """The time of the call in microseconds, by the store's clock. A greater number is a later call."""
    at: float
    id: str = ""
    flow: str | None = None
    due: float = 0.0
    expires: float | None = None

    @staticmethod
    def of(envelope: Envelope) -> "NumberedCall":
        at = envelope.enqueued_at.timestamp()
        return NumberedCall(
            number=envelope.debounce_number or int(at * 1e6),
            at=at,
            id=envelope.id,
            flow=envelope.flow,
            due=envelope.due_at.timestamp(),
            expires=envelope.expires_at.timestamp() if envelope.expires_at else None,
        )


class Calls(msgspec.Struct, omit_defaults=True):
    """The record of a series."""

    counter: int = 0
    """The greatest number that was given out."""
    since: float | None = None
    """When the series began."""
    latest: NumberedCall | None = None
    """The latest call that has not ended."""
    earlier: list[NumberedCall] = []
    """The few before it that have not ended, in order. One of them takes its place if it is cancelled."""
    owed: NumberedCall | None = None
    """The last call of a series that has reached its `max_wait`. It runs, although others have come since."""
    started: NumberedCall | None = None
    discarded: int = 0
    """The greatest number of a call that a later one has replaced."""

    @property
    def waiting(self) -> list[NumberedCall]:
        return [*self.earlier, self.latest] if self.latest else []

    def set_waiting(self, calls: list[NumberedCall]) -> None:
        in_order = sorted(calls, key=lambda call: call.number)
        self.latest = in_order.pop() if in_order else None
        self.earlier = in_order[-_MOST_EARLIER:]


class Series:
    def __init__(self, store: Store, job: Declaration, envelope: Envelope) -> None:
        debounce = job.options.debounce
        assert debounce
        self._store = store
        self._job = job.name
        self._wait = debounce.wait.total_seconds()
        self._max_wait = debounce.max_wait.total_seconds() if debounce.max_wait else float("inf")
        self.key = f"debounce:{digest(store.scoped(f'{job.first_name} {envelope.debounce_key}'))}"

    def number_without_asking(self, envelope: Envelope) -> tuple[int, float]:
        """Return the call's number and its seconds to wait, as they are while the store is down."""
        return int((envelope.enqueued_at.timestamp() + self._store.skew) * 1e6), self._wait

    def take_a_number(self, envelope: Envelope) -> tuple[int, float]:
        """Return the call's number and its seconds to wait."""

        def take(calls: Calls) -> tuple[int, float]:
            now = self._store.now()
            number, wait = self.number_without_asking(envelope)
            # A number from the future was given by a clock that is ahead. A call made just now is still later.
            if calls.counter >= int(now * 1e6) and now - number / 1e6 < _SENT_AT_ONCE:
                number = calls.counter + 1
            calls.counter = max(calls.counter, number)
            left = self._max_wait if calls.since is None else calls.since + self._max_wait - now
            return number, min(wait, left) if left > 0 else wait

        return self._change(take)

    def mark_sent(self, call: NumberedCall, sent_at: float) -> None:
        """From now on, the call replaces the earlier ones."""

        def mark(calls: Calls) -> None:
            # A quick worker may have come to it first.
            if call.number <= calls.discarded or (calls.started and call.number <= calls.started.number):
                return
            if calls.since is not None and sent_at >= calls.since + self._max_wait:
                if not calls.owed or calls.owed.at < sent_at - _LOST_AFTER:
                    calls.owed = calls.latest
                calls.since = None
            if calls.since is None:
                calls.since = sent_at
            # One that is long overdue may be lost. A call that was sent before it would be lost with it, but not this.
            others = [each for each in calls.waiting if each.id != call.id and not self._is_lost(each, sent_at)]
            calls.set_waiting([*others, call])

        self._change(mark)

    def is_replaced(self, call: NumberedCall) -> bool:
        calls = _decode(self._store.read(self.key))
        if calls.started and calls.started.number > call.number:
            return True
        if calls.owed and calls.owed.number == call.number:
            return False
        return any(each.number > call.number and self._is_live(each) for each in reversed(calls.waiting))

    def note_run(self, call: NumberedCall) -> None:
        def note(calls: Calls) -> None:
            if calls.started and calls.started.number >= call.number:
                return
            calls.started = call
            if calls.owed and calls.owed.number <= call.number:
                calls.owed = None
            if not calls.latest or calls.latest.number <= call.number:
                calls.since = None

        self._change(note)

    def note_end(self, call: NumberedCall, *, replaced: bool) -> None:
        def note(calls: Calls) -> None:
            calls.set_waiting([each for each in calls.waiting if each.number != call.number])
            if replaced:
                calls.discarded = max(calls.discarded, call.number)
            if calls.owed and calls.owed.number == call.number:
                calls.owed = None
            if not calls.latest:
                calls.since = None

        self._change(note)

    def _is_live(self, call: NumberedCall) -> bool:
        if call.expires and call.expires + self._store.skew < self._store.now():
            return False
        return not is_cancelled(self._store, call.id, job=self._job, enqueued_at=call.at, flow=call.flow)

    def _is_lost(self, call: NumberedCall, now: float) -> bool:
        return max(call.due, call.at + self._wait) + _LOST_AFTER < now

    def _change(self, function: Callable[[Calls], T]) -> T:
        def apply(old: bytes | None) -> tuple[bytes, float | None, T]:
            calls = _decode(old)
            value = function(calls)
            seconds = self._wait + _KEPT_ONCE_ENDED
            if calls.latest:
                until_due = max(call.due for call in calls.waiting) - self._store.now()
                seconds = max(until_due, 0) + _KEPT_WHILE_WAITING
            return msgspec.json.encode(calls), seconds, value

        return self._store.change(self.key, apply)


def _decode(record: bytes | None) -> Calls:
    return msgspec.json.decode(record or b"{}", type=Calls)
