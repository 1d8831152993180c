"""Running only the last of a series of calls.

Every call sends a delayed message of its own, with a number from the store, and is marked as the latest only once that
is confirmed. A worker discards a call when a later one is marked. So a crash costs an extra run, and never the last.
"""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import msgspec

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._features.base import StoreMiddleware, best_effort, digest, key_of, later, store_for
from unijob._hooks import context
from unijob._job.outcome import Outcome
from unijob._job.run import running
from unijob._middleware import Batch, Execution
from unijob._serialization.envelope import Envelope
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import InvalidOption
from unijob.store.base import Store
from unijob.store.lock import Lock

T = TypeVar("T")

_KEPT = 86_400.0
_OWED_FOR = 3600.0  # a job that its backend has lost must not stand in for all later ones
_TOGETHER = 1.0  # calls that are this close may be sent in either order
_WAIT_FOR_A_RUN = 0.5


class Call(msgspec.Struct):
    number: int
    at: float

    def supersedes(self, other: "Call") -> bool:
        """An earlier call that is sent late, as from an outbox, must not take the place of a later one."""
        return self.number > other.number and self.at >= other.at - _TOGETHER


class Calls(msgspec.Struct):
    counter: int = 0
    since: float | None = None
    """When the series began."""
    latest: Call | None = None
    owed: Call | None = None
    """The last call of a series that has reached its `max_wait`. It runs, although others have come since."""
    started: Call | None = None


class Debounces(StoreMiddleware):
    option = "debounce"

    def fields(self, job: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        assert job.options.debounce
        key = key_of(job.options.debounce.key or _all_arguments, job, args, kwargs)
        if context_key := context.current_key(job.name):
            key = digest(f"{key} {context_key}")
        return {"debounce_key": settings().keys.blind(key)}

    def refusal(self, job: Declaration, adapter: Adapter) -> Exception | None:
        if job.options.limit and job.options.limit.on_conflict == "discard":
            return InvalidOption(
                f"{job.name}: a debounce keeps the last call, and on_conflict='discard' the first; choose one."
            )
        return super().refusal(job, adapter)

    def around_send(self, batch: Batch, proceed: Callable[[], None]) -> None:
        if batch.adapter.in_caller or not store_for(batch.adapter):
            return proceed()
        numbered: dict[str, tuple[_Series, float]] = {}
        keyed = [each for each in batch.envelopes if each.debounce_key]
        calls = [(store, _Series(store, job, each), each) for store, job, each in self.ours_in(batch, keyed)]
        changed = {each.id: _delayed(each, series.wait) for _, series, each in calls}  # should the store be down
        with best_effort("debounced", batch):
            for store, series, envelope in calls:
                numbered[envelope.id] = series, store.now()
                number, wait = series.change(series.take_a_number)
                changed[envelope.id] = _delayed(envelope, wait).replace(debounce_number=number)
        batch.envelopes = [changed.get(each.id, each) for each in batch.envelopes]
        proceed()
        with best_effort("marked as the latest"):
            for envelope in [] if batch.store_is_down else batch.envelopes:
                if envelope.id in numbered:
                    series, called = numbered[envelope.id]
                    series.change(partial(series.mark, _call(envelope), called))
        return None

    def run(self, store: Store, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        envelope, inline = execution.envelope, execution.adapter.in_caller
        if not envelope.debounce_key or (inline and running.get(None) is not None):  # it might wait for its own caller
            return proceed()
        series = _Series(store, execution.job, envelope)
        if series.is_superseded(_call(envelope), series.read()):
            return Outcome("discarded", envelope)
        lock = Lock(store, f"{series.key}:run")
        while not lock.renew():
            if not inline:
                return Outcome("postponed", later(envelope, _WAIT_FOR_A_RUN))
            time.sleep(0.05)
        try:
            if series.is_superseded(_call(envelope), series.read()):
                return Outcome("discarded", envelope)
            with Periodic(f"Renewing the turn of {execution.job.name}", lock.renew, timings.renew):
                return proceed()
        finally:
            with best_effort("noted as ended"):
                if execution.started:  # and not blocked by its limit or its rate
                    series.change(partial(series.note_run, _call(envelope)))
                lock.release()


class _Series:
    """The calls of one job with one key."""

    def __init__(self, store: Store, job: Declaration, envelope: Envelope) -> None:
        debounce = job.options.debounce
        assert debounce
        self._store, self.wait = store, debounce.wait.total_seconds()
        self._max_wait = debounce.max_wait.total_seconds() if debounce.max_wait else float("inf")
        self.key = f"debounce:{digest(store.scoped(f'{job.name} {envelope.debounce_key}'))}"

    def read(self) -> Calls:
        return msgspec.json.decode(self._store.read(self.key) or b"{}", type=Calls)

    def change(self, function: Callable[[Calls], T]) -> T:
        def apply(old: bytes | None) -> tuple[bytes, float, T]:
            value = function(calls := msgspec.json.decode(old or b"{}", type=Calls))
            return msgspec.json.encode(calls), self.wait + _KEPT, value

        return self._store.change(self.key, apply)

    def take_a_number(self, calls: Calls) -> tuple[int, float]:
        """With the seconds to wait. Numbers follow the clock, so they still grow when the record is lost."""
        now = self._store.now()
        calls.counter = max(calls.counter + 1, int(now * 1e6))
        left = self._max_wait - (0 if calls.since is None else now - calls.since)
        return calls.counter, min(self.wait, left) if left > 0 else self.wait

    def mark(self, call: Call | None, called: float, calls: Calls) -> None:
        if not call or (calls.started and calls.started.number >= call.number):
            return
        if calls.since is not None and called >= calls.since + self._max_wait:
            if not calls.owed or calls.owed.at < called - _OWED_FOR:
                calls.owed = calls.latest
            calls.since = None
        calls.since = called if calls.since is None else calls.since
        if not calls.latest or call.supersedes(calls.latest):
            calls.latest = call

    def is_superseded(self, call: Call | None, calls: Calls) -> bool:
        rivals = [calls.started] if call == calls.owed else [calls.started, calls.latest]
        return any(call and rival and rival.supersedes(call) for rival in rivals)

    def note_run(self, call: Call | None, calls: Calls) -> None:
        if call and (not calls.started or call.number > calls.started.number):
            calls.started = call
            if calls.owed and calls.owed.number <= call.number:
                calls.owed = None
            if not (calls.latest and calls.latest.supersedes(call)):
                calls.since = None


def _all_arguments(*args: object, **kwargs: object) -> object:
    return args, kwargs


def _call(envelope: Envelope) -> Call | None:
    """None for one that was sent while the store was down. Nothing supersedes that."""
    return Call(envelope.debounce_number, envelope.enqueued_at.timestamp()) if envelope.debounce_number else None


def _delayed(envelope: Envelope, seconds: float) -> Envelope:
    due = _clock.now() + timedelta(seconds=seconds)
    return envelope.replace(run_at=max(due, envelope.run_at or due))
