"""Keeping a cancelled job from starting, and stopping one that runs."""

from collections.abc import Callable

from unijob._adapter.base import Adapter
from unijob._execute.interrupt import runs
from unijob._features.base import best_effort, waiting_for_the_store
from unijob._features.cancel.requests import Requests
from unijob._features.view import ViewMiddleware
from unijob._fork import PerProcess
from unijob._job.outcome import Outcome
from unijob._middleware import Execution
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob._threads import Periodic
from unijob.errors import StoreError

_WATCH_EVERY = 0.25


class Cancel(ViewMiddleware[Requests]):
    view = Requests

    def run(self, view: Requests, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        try:
            if view.cover(execution.envelope):
                return Outcome("cancelled", execution.envelope)
        except StoreError as error:
            return waiting_for_the_store(execution, error)
        if view.shared:
            _watcher.get()
        return proceed()

    def amend(self, execution: Execution, outcome: Outcome) -> Outcome:
        """Any end of a cancelled job but success is `cancelled`, a kill included."""
        if outcome.kind == "blocked" or outcome.unsettled or outcome.repeated:
            return outcome
        assert execution.store
        requests = Requests.of(execution.store)
        if outcome.kind != "succeeded":
            requests.look()
        if not _known_to_cover(requests, execution.envelope):
            return outcome
        _note_met(requests, execution.envelope.id)
        if outcome.kind == "succeeded":
            return outcome
        # A bridged task's host must hear of one end. It has not yet, if it expects the task to run again.
        return Outcome("cancelled", execution.envelope, host_knows=outcome.host_knows and not outcome.runs_again)

    def before_discard(self, parked: Parked, adapter: Adapter, *, cancelled: bool) -> None:
        requests = Requests.current()
        if cancelled and requests:
            _note_met(requests, parked.id)


def _note_met(requests: Requests, id: str) -> None:
    with best_effort("noted as cancelled"):
        requests.met(id)


def stop_cancelled_runs() -> None:
    if not runs():
        return
    requests = Requests.current()
    if not requests:
        return
    requests.look()
    for run in runs():
        if _known_to_cover(requests, run.envelope):
            run.request()


def _known_to_cover(requests: Requests, envelope: Envelope) -> bool:
    """This is for a job that has started. In doubt it goes on, and is checked again before its next run."""
    try:
        return requests.cover(envelope)
    except StoreError:
        return False


_watcher = PerProcess(lambda: Periodic("Stopping cancelled jobs", stop_cancelled_runs, _WATCH_EVERY).start())
