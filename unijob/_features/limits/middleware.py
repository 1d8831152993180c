"""Running at most so many jobs at once for a key."""

from collections.abc import Callable, Sequence
from typing import Any

from unijob._config.registry import Declaration
from unijob._features.base import StoreMiddleware, best_effort, key_of, store_for, with_key
from unijob._features.cancel.requests import Requests
from unijob._features.limits.slot import Slot
from unijob._features.limits.waitlist import WAKE, wake
from unijob._hooks.events import emit
from unijob._job.outcome import Outcome
from unijob._middleware import Batch, Execution
from unijob._serialization.envelope import Envelope
from unijob.store.base import Store


class Limits(StoreMiddleware):
    option = "limit"
    control_messages = {WAKE: wake}

    def fields(self, job: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        if not (key := job.options.limit and job.options.limit.key):
            return {}
        return {"limit_key": key_of(key, job, args, kwargs)}

    def around_send(self, batch: Batch, proceed: Callable[[], None]) -> None:
        """With the store down, no job is dropped, and the worker holds the limit."""
        admitted = []
        with best_effort("noted as sent", batch):
            for store, job, envelope in self.ours_in(batch, batch.envelopes):
                if not (slot := _discarding(store, job, envelope)):
                    continue
                if slot.admit() or slot.admit(Requests.of(store).fresh().cover_id):
                    admitted.append(slot)
                else:
                    batch.drop(envelope)
                    emit("discarded", envelope)
        settle = Slot.uncount
        try:
            proceed()
            settle = Slot.confirm
        finally:
            with best_effort("noted as sent", batch):
                for slot in [] if batch.store_is_down else admitted:
                    settle(slot)

    def run(self, store: Store, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        job, adapter = execution.job, execution.adapter
        assert job.options.limit
        envelope = with_key(execution, "limit_key", job.options.limit.key)
        slot = Slot(store, job.name, job.options.limit, envelope)
        if not slot.take(adapter):
            return Outcome("blocked", envelope)
        with slot.held(adapter):
            outcome = proceed()
            if outcome.runs_again and _discarding(store, job, envelope):
                with best_effort("noted as waiting"):  # before its slot is free, so that no new job slips in
                    slot.count()
        return outcome

    def after_run(self, execution: Execution, outcome: Outcome) -> None:
        store = store_for(execution.adapter)
        if store and outcome.kind != "blocked" and (slot := _discarding(store, execution.job, outcome.envelope)):
            with best_effort(f"noted as {outcome.kind}"):
                slot.count() if outcome.runs_again else slot.uncount()
        if (
            store
            and outcome.kind in ("cancelled", "discarded")
            and not execution.started
            and (limit := execution.job.options.limit)
        ):
            with best_effort(f"noted as {outcome.kind}"):
                Slot(store, execution.job.name, limit, outcome.envelope).forgo(execution.adapter)


def _discarding(store: Store, job: Declaration, envelope: Envelope) -> Slot | None:
    limit = job.options.limit
    if not limit or limit.on_conflict != "discard" or (limit.key and not envelope.limit_key):
        return None
    return Slot(store, job.name, limit, envelope)
