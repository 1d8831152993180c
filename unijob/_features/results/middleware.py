"""Keeping what becomes of a job."""

from collections.abc import Callable
from contextlib import suppress

from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._features.base import StoreMiddleware, best_effort, store_for
from unijob._features.results import records
from unijob._job.outcome import Outcome
from unijob._job.run import Report
from unijob._middleware import Batch, Execution
from unijob._serialization.envelope import Envelope
from unijob.errors import UnijobError
from unijob.store.base import Store


class Results(StoreMiddleware):
    option = "keep_result"
    control_messages = {records.RECORD: records.record_late}

    def around_send(self, batch: Batch, proceed: Callable[[], None]) -> None:
        noted = []
        with best_effort("noted as sent", batch):
            for store, job, envelope in self.ours_in(batch, batch.dropped):
                records.note(store, job, envelope, "discarded")
            for store, job, envelope in self.ours_in(batch, batch.envelopes):
                records.note(store, job, envelope, "waiting")
                noted.append((store, job, envelope))
        try:
            proceed()
        except BaseException:
            with best_effort("noted as unsent"):
                for store, job, envelope in [] if batch.store_is_down else noted:
                    records.note(store, job, envelope, "unknown")
            raise

    def run(self, store: Store, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        if records.note(store, execution.job, execution.envelope, "running").cancelled:
            return Outcome("cancelled", execution.envelope)  # sooner than this worker would have heard of it
        return proceed()

    def progress_writer(self, job: Declaration, envelope: Envelope) -> Callable[[Report], None] | None:
        if not (store := settings().opened_store):
            return None
        return lambda report: records.amend(store, envelope.id, ["running"], progress=report)

    def after_run(self, execution: Execution, outcome: Outcome) -> None:
        if outcome.kind != "blocked" and not outcome.repeated and (store := store_for(execution.adapter)):
            with best_effort(f"noted as {outcome.kind}"):
                records.note_outcome(store, execution, outcome)

    def before_retry(self, envelope: Envelope) -> None:
        job = registry.find(envelope.job)
        with suppress(UnijobError):  # also where no store was ever made
            if (not job or job.options.keep_result) and (store := settings().opened_store):
                records.reopen(store, envelope.id)
