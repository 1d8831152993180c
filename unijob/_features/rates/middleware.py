"""Starting at most so many jobs in a given time."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from unijob._config.registry import Declaration
from unijob._features.base import StoreMiddleware, best_effort, key_of, store_for, with_key
from unijob._features.rates.pacer import PACE, Pacer, look_after
from unijob._job.outcome import Outcome
from unijob._middleware import Execution
from unijob.store.base import Store

_LATE = 0.005


class Rates(StoreMiddleware):
    option = "rate"
    control_messages = {PACE: look_after}

    def fields(self, job: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        key = job.options.rate and job.options.rate.key
        return {"rate_key": key_of(key, job, args, kwargs)} if key else {}

    def run(self, store: Store, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        job, rate = execution.job, execution.job.options.rate
        assert rate
        arrived = with_key(execution, "rate_key", rate.key)
        execution.envelope = envelope = arrived.replace(rate_turn=None)
        pacer = Pacer.of(store, execution.adapter, job.name, rate, envelope)
        may_be_late = max(rate.interval / 2, _LATE)  # any later, it would come too close to the next
        while (start := pacer.reserve(arrived)) is not None:
            if not execution.adapter.shares_callers_state:  # a test's clock is not waited for
                time.sleep(max(start - store.now(), 0))
            if store.now() - start <= may_be_late:
                return proceed()
            may_be_late *= 2  # a slow store makes every start late
        pacer.join(envelope)
        return Outcome("blocked", envelope)

    def after_run(self, execution: Execution, outcome: Outcome) -> None:
        """A job that never came to take its turn passes it on."""
        envelope, rate = execution.envelope, execution.job.options.rate
        if envelope.rate_turn and rate and (store := store_for(execution.adapter)):
            with best_effort("passed over"):
                Pacer.of(store, execution.adapter, execution.job.name, rate, envelope).send_on(envelope.rate_turn)
