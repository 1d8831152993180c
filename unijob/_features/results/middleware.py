"""Keeping what becomes of a job."""

from collections.abc import Callable
from contextlib import suppress

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._features.base import StoreMiddleware, best_effort, store_for
from unijob._features.pause.control import past_pauses
from unijob._features.results import records
from unijob._job.outcome import Outcome
from unijob._job.run import Report
from unijob._middleware import Batch, Execution
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import BrokerError, MissingKey, UnijobError
from unijob.store.base import Store


class Results(StoreMiddleware):
    option = "keep_result"
    control_messages = {records.RECORD: past_pauses(records.record_late)}

    def applies_to(self, envelope: Envelope) -> bool:
        """A job that this worker does not know may have a result too."""
        return envelope.unknown_since is not None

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
        except BaseException as error:
            confirmed = error.confirmed if isinstance(error, BrokerError) else frozenset()
            with best_effort("noted as unsent"):
                for store, job, envelope in noted:
                    if not batch.store_is_down and envelope.id not in confirmed:
                        records.note(store, job, envelope, "unknown")
            raise

    def around_run(self, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        if not execution.job.options.keep_result:
            return proceed()
        return super().around_run(execution, proceed)

    def run(self, store: Store, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        if records.note(store, execution.job, execution.envelope, "running").cancelled:
            return Outcome("cancelled", execution.envelope)  # sooner than this worker would have heard of it
        return proceed()

    def progress_writer(self, job: Declaration, envelope: Envelope) -> Callable[[Report], None] | None:
        store = settings().opened_store
        if not store:
            return None
        return lambda report: records.amend(store, envelope.id, ["running"], progress=report)

    def after_run(self, execution: Execution, outcome: Outcome) -> None:
        store = store_for(execution.adapter)
        if not store or outcome.kind == "blocked" or outcome.repeated:
            return
        with best_effort(f"noted as {outcome.kind}"):
            if execution.job.options.keep_result:
                records.note_outcome(store, execution, outcome)
            elif not outcome.runs_again and not registry.find(execution.job.name):
                with suppress(MissingKey):
                    records.note_end_of_unknown(store, outcome)

    def before_retry(self, envelope: Envelope) -> None:
        with suppress(UnijobError):  # also where no store was ever made
            if store := _store_of_result(envelope.job):
                records.reopen(store, envelope.id)

    def before_discard(self, parked: Parked, adapter: Adapter, *, cancelled: bool) -> None:
        with suppress(UnijobError):
            store = _store_of_result(parked.job) if parked.job else None
            if store:
                # It says "waiting" if a command was killed as it retried the job.
                records.amend(store, parked.id, ["failed", "waiting"], state="discarded", cancelled=cancelled)


def _store_of_result(name: str) -> Store | None:
    """A job that the command has not loaded may have a result."""
    job = registry.find(name)
    if job and not job.options.keep_result:
        return None
    return settings().opened_store
