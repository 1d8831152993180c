"""`inline://`: the whole path, in the caller."""

import logging
from collections.abc import Callable, Sequence

from unijob._adapter.base import Adapter
from unijob._adapter.capabilities import Capabilities
from unijob._adapter.protocols import lacks
from unijob._adapter.url import BackendURL
from unijob._config.registry import Declaration
from unijob._execute import rules
from unijob._execute.deadline import GREEN_FIX, deadlines, timeout_level
from unijob._execute.execute import settle
from unijob._execute.perform import run
from unijob._hooks.events import printable, title
from unijob._job.outcome import Outcome
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import ConfigurationError, JobCancelled, JobTimeout

log = logging.getLogger("unijob")


def from_url(url: BackendURL, prefix: str | None) -> "InlineAdapter":
    if url.location.strip("/"):
        raise ConfigurationError("inline:// takes no host, path or options; write just inline://")
    fix = "Inline jobs run at once; configure thread:// or a broker, such as huey+sqlite:///jobs.db."
    return InlineAdapter("inline://", fix)


class InlineAdapter(Adapter):
    """Runs jobs in the caller. It also stands in for a host's eager mode."""

    in_caller = in_process = True
    batch_size = 1  # so that enqueue_all knows which job raised

    def __init__(
        self, name: str, fix: str, *, skips_delays: bool = False, propagates: Callable[[], bool] = lambda: True
    ) -> None:
        """`fix` says what would give jobs a delay. The keywords are for an eager host's own rules.

        With `skips_delays`, a delayed job runs at once. `propagates` tells whether a job's error reaches its caller.
        """
        self.name = name
        self._fixes = {"delay": fix, "timeout": GREEN_FIX}
        self._skips_delays = skips_delays
        self._propagates = propagates

    def capabilities(self, queue: str) -> Capabilities:
        return Capabilities(delay=False, skips_delays=self._skips_delays, timeout=timeout_level(), fixes=self._fixes)

    def send(self, envelopes: Sequence[Envelope]) -> None:
        for envelope in envelopes:
            self.call(envelope)

    def park(self, parked: Parked) -> None:
        raise lacks(self, "has no failed set")

    def call(self, envelope: Envelope) -> object:
        """Run the job and its retries, and return its value. An error that would park it is raised or logged."""
        own_error = None

        def run_once(job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
            nonlocal own_error
            outcome = _run_without_waiting(job, envelope, adapter)
            own_error = outcome.exception
            return outcome

        outcome = Outcome("retried", Envelope.loads(envelope.dumps()))
        while outcome.runs_again:
            outcome = settle(self, outcome.envelope.replace(run_at=None), run_once)
        error = outcome.exception
        if outcome.kind == "parked" and error:
            # The caller always hears of a job that could not start, as when the store is down, and of an exit.
            has_failed = error is own_error and isinstance(error, Exception | JobTimeout)
            if self._propagates() or not has_failed:
                raise error
            log.error("%s failed: %s", title(envelope), printable(str(outcome.error)), exc_info=error)
        if outcome.kind == "discarded" and outcome.error:
            log.warning("%s was discarded: %s", title(envelope), printable(str(outcome.error)))
        return outcome.value


def _run_without_waiting(job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
    outcome = run(job, envelope, adapter)
    error = outcome.exception
    if error and (isinstance(error, JobCancelled) or any(each.rung for each in deadlines.get())):
        raise error  # the timeout or the cancel of the job that enqueued this one
    if error and outcome.kind == "retried":
        index = rules.rule_for(job, error) or 0
        is_unlimited = job.options.retry[index].attempts is None
        if is_unlimited and outcome.envelope.failures[index] >= rules.RUNS_WITHOUT_WAITING:
            return Outcome.of("parked", envelope, error)
    return outcome
