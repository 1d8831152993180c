"""Delaying each debounced call, and discarding it if a later one is waiting.

Every call sends a delayed message of its own, and replaces the earlier ones only once that is confirmed. So a crash
costs an extra run, and never the last.
"""

import time
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Any

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._features.base import StoreMiddleware, best_effort, digest, key_of, later, store_for
from unijob._features.debounce.series import NumberedCall, Series
from unijob._hooks import context
from unijob._job.outcome import Outcome
from unijob._job.run import running
from unijob._middleware import Batch, Execution
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import BrokerError, InvalidOption
from unijob.store.base import Store
from unijob.store.lock import Lock

_WAIT_FOR_A_RUN = 0.5
_WAIT_INLINE = 0.05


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
        store = store_for(batch.adapter)
        if batch.adapter.in_caller or not store:
            proceed()
            return
        sent_at = store.now()
        series = self._number_the_calls(batch, store)

        def mark_sent(ids: Collection[str]) -> None:
            with best_effort("marked as the latest"):
                for envelope in batch.envelopes:
                    if envelope.id in ids and envelope.id in series and not batch.store_is_down:
                        series[envelope.id].mark_sent(NumberedCall.of(envelope), sent_at)

        try:
            proceed()
        except BrokerError as error:
            mark_sent(error.confirmed)
            raise
        mark_sent(series)

    def _number_the_calls(self, batch: Batch, store: Store) -> dict[str, Series]:
        """Give each debounced envelope its number and its delay, and return their series by id."""
        found, envelopes = {}, []
        for envelope in batch.envelopes:
            job = registry.find(envelope.job) if envelope.debounce_key else None
            if not job or not job.options.debounce:
                envelopes.append(envelope)
                continue
            series = found[envelope.id] = Series(store, job, envelope)
            number, wait = series.number_without_asking(envelope)
            if not batch.store_is_down:
                with best_effort("debounced", batch):
                    number, wait = series.take_a_number(envelope)
            due = _clock.now() + timedelta(seconds=wait)
            envelopes.append(envelope.replace(debounce_number=number, run_at=max(due, envelope.run_at or due)))
        batch.envelopes = envelopes
        return found

    def run(self, store: Store, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        envelope, inline = execution.envelope, execution.adapter.in_caller
        if not envelope.debounce_key:
            return proceed()
        if inline and running.get(None) is not None:  # it might wait for its own caller
            return proceed()
        series, call = Series(store, execution.job, envelope), NumberedCall.of(envelope)
        if not inline and series.is_replaced(call):
            return Outcome("discarded", envelope)
        lock = Lock(store, f"{series.key}:run")
        while not lock.renew():
            if not inline:
                return Outcome("postponed", later(envelope, _WAIT_FOR_A_RUN))
            time.sleep(_WAIT_INLINE)
        outcome = None
        try:
            if not inline and series.is_replaced(call):  # by the run that has just given up the lock
                return Outcome("discarded", envelope)
            with Periodic(f"Renewing the turn of {execution.job.name}", lock.renew, timings.renew):
                outcome = proceed()
            return outcome
        finally:
            with best_effort("noted as ended"):
                # It has not run if its limit or its rate has held it back, and a cancelled run stands in for none.
                if execution.started and not (outcome and outcome.kind == "cancelled"):
                    series.note_run(call)
                lock.release()

    def after_store(self, execution: Execution, outcome: Outcome) -> None:
        envelope, store = execution.envelope, store_for(execution.adapter)
        if outcome.runs_again or outcome.kind == "blocked" or not (store and envelope.debounce_key):
            return
        replaced = outcome.kind == "discarded" and not outcome.error and not execution.started
        with best_effort("noted as ended"):
            Series(store, execution.job, envelope).note_end(NumberedCall.of(envelope), replaced=replaced)


def _all_arguments(*args: object, **kwargs: object) -> object:
    return args, kwargs
