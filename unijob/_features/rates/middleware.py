"""Starting at most so many jobs in a given time."""

from collections.abc import Callable, Sequence
from typing import Any

from unijob import _clock
from unijob._config.registry import Declaration
from unijob._features.base import StoreMiddleware, best_effort, key_of, store_for, with_key
from unijob._features.gates.keys import limit_keys
from unijob._features.rates.pacer import Pacer
from unijob._job.outcome import Outcome
from unijob._middleware import Execution
from unijob._serialization.envelope import Envelope
from unijob.store.base import Store

_LATE = 0.005


class Rates(StoreMiddleware):
    option = "rate"

    def fields(self, job: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        assert job.options.rate
        key = job.options.rate.key
        return {"rate_key": key_of(key, job, args, kwargs)} if key else {}

    def run(self, store: Store, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        job, rate = execution.job, execution.job.options.rate
        assert rate
        arrived = with_key(execution, "rate_key", rate.key)
        execution.envelope = arrived.replace(rate_turn=None)
        pacers = Pacer.all(store, execution.adapter, job, arrived)
        limit = " ".join(limit_keys(store, job, arrived))
        may_be_late = max(rate.interval / 2, _LATE)  # any later, it would come too close to the next
        while True:
            start = _reserve(pacers, arrived, limit)
            if start is None:
                return Outcome("blocked", execution.envelope)
            _clock.sleep(start - store.now())
            if store.now() - start <= may_be_late:
                return proceed()
            may_be_late *= 2  # a slow store makes every start late

    def after_run(self, execution: Execution, outcome: Outcome) -> None:
        """A job that never came to take its turn passes it on."""
        job, envelope = execution.job, execution.envelope
        store = store_for(execution.adapter)
        if store and envelope.rate_turn:
            blocked_by = " ".join(limit_keys(store, job, envelope)) if outcome.kind == "blocked" else ""
            with best_effort("passed over"):
                for pacer in Pacer.all(store, execution.adapter, job, envelope):
                    pacer.pass_turn_on(envelope.rate_turn, blocked_by)


def _reserve(pacers: list[Pacer], envelope: Envelope, limit: str) -> float | None:
    """Return a start that each of them allows, or None once the job has joined a waitlist."""
    starts = []
    for pacer in pacers:
        start = pacer.reserve(envelope, limit)
        if start is None:
            return None
        starts.append(start)
    return max(starts)
