"""Keeping a cancelled job from starting, and stopping one that runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from unijob._execute.interrupt import runs
from unijob._features.base import best_effort
from unijob._features.cancel.requests import Requests
from unijob._fork import PerProcess
from unijob._job.outcome import Outcome
from unijob._middleware import Execution, Middleware, Role
from unijob._threads import Periodic

_EVERY = 0.25


class Cancel(Middleware):
    envelope_field = "id"  # any job can be cancelled

    def around_run(self, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        if requests := Requests.current():
            requests.look()
            if requests.cover(execution.envelope):
                return Outcome("cancelled", execution.envelope)
            if requests.shared:
                _watcher.get()
        return proceed()

    def amend(self, execution: Execution, outcome: Outcome) -> Outcome:
        """Any end of a cancelled job but success is `cancelled`, a kill included."""
        if outcome.kind == "blocked" or outcome.unsettled or outcome.repeated or not (requests := Requests.current()):
            return outcome
        if outcome.kind != "succeeded":
            requests.look()
        if not requests.cover(execution.envelope):
            return outcome
        with best_effort("noted as cancelled"):
            requests.met(execution.envelope)
        return outcome if outcome.kind == "succeeded" else Outcome("cancelled", execution.envelope)

    def in_worker(self, role: Role) -> AbstractContextManager[object]:
        running = ExitStack()
        if role.stock and (requests := Requests.current()):
            running.callback(requests.keep_looking().stop, 1)
        return running


def stop_cancelled_runs() -> None:
    if runs() and (requests := Requests.current()):
        requests.look()
        for run in runs():
            if requests.cover(run.envelope):
                run.request()


_watcher = PerProcess(lambda: Periodic("Stopping cancelled jobs", stop_cancelled_runs, _EVERY).start())
