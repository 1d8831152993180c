"""Keeping a cancelled job from starting, and stopping one that runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from unijob._config.settings import settings
from unijob._execute.interrupt import runs
from unijob._features.base import best_effort
from unijob._features.cancel.requests import Requests
from unijob._fork import PerProcess
from unijob._job.outcome import Outcome
from unijob._middleware import Execution, Middleware
from unijob._threads import Periodic
from unijob.errors import ConfigurationError

_EVERY = 0.25


class Cancel(Middleware):
    envelope_field = "id"  # any job can be cancelled

    def around_run(self, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        if requests := _requests():
            requests.look()
            if requests.cover(execution.envelope):
                return Outcome("cancelled", execution.envelope)
            if requests.shared:
                _watcher.get()
        return proceed()

    def amend(self, execution: Execution, outcome: Outcome) -> Outcome:
        """Any end of a cancelled job but success is `cancelled`, a kill included."""
        if outcome.kind == "blocked" or outcome.unsettled or outcome.repeated or not (requests := _requests()):
            return outcome
        if outcome.kind != "succeeded":
            requests.look()
        if not requests.cover(execution.envelope):
            return outcome
        with best_effort("noted as cancelled"):
            requests.met(execution.envelope)
        return outcome if outcome.kind == "succeeded" else Outcome("cancelled", execution.envelope)

    def in_worker(self, *, once: bool, stock: bool) -> AbstractContextManager[object]:
        """A worker that forks for each job hands its view down, so that no job has to ask."""
        running = ExitStack()
        if stock and (requests := _requests()):
            running.callback(Periodic("Reading cancels", requests.look, _EVERY).start(at_once=True).stop, 1)
        return running


def stop_cancelled_runs() -> None:
    if runs() and (requests := _requests()):
        requests.look()
        for run in runs():
            if requests.cover(run.envelope):
                run.request()


def _requests() -> Requests | None:
    try:
        store = settings().opened_store
    except ConfigurationError:  # then nobody can have cancelled anything
        return None
    return Requests.of(store) if store else None


_watcher = PerProcess(lambda: Periodic("Stopping cancelled jobs", stop_cancelled_runs, _EVERY).start())
