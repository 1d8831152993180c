"""`inline://`: the whole path, in the caller."""

import logging
from collections.abc import Sequence

from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._run import rules
from unijob._run.current import Later, never
from unijob._run.deadline import GREEN_FIX, deadlines, timeout_level
from unijob._run.delivery import printable
from unijob._run.perform import attempt
from unijob._seam.base import Adapter
from unijob._seam.capabilities import Capabilities
from unijob._seam.url import BackendURL
from unijob._send.refusal import refusal
from unijob._wire.envelope import Envelope
from unijob._wire.parked import Parked
from unijob.errors import ConfigurationError, StepError, UnknownJob

log = logging.getLogger("unijob")

_RUNS_OF_AN_UNLIMITED_RULE = 5


def from_url(url: BackendURL, prefix: str | None) -> "InlineAdapter":
    if url.location.strip("/"):
        raise ConfigurationError("inline:// takes no host, path or options; write just inline://")
    fix = "Inline jobs run at once; configure thread:// or a broker, such as huey+sqlite:///jobs.db."
    return InlineAdapter("inline://", fix)


class InlineAdapter(Adapter):
    """Runs jobs in the caller. It also stands in for a host's eager mode."""

    batch_size = 1  # so that enqueue_all knows which job raised

    def __init__(self, name: str, fix: str) -> None:
        """`fix` says what would give jobs a delay."""
        self.name = name
        self._fixes = {"delay": fix, "timeout": GREEN_FIX}

    def capabilities(self, queue: str) -> Capabilities:
        return Capabilities(delay=False, timeout=timeout_level(), fixes=self._fixes)

    def send(self, envelopes: Sequence[Envelope]) -> None:
        for envelope in envelopes:
            again: Envelope | None = Envelope.loads(envelope.dumps())
            while again:
                again = self._run(again)

    def park(self, parked: Parked) -> None:
        raise self._lacks("has no failed set")

    def _run(self, envelope: Envelope) -> Envelope | None:
        """Run the job once, and return its retry. An error that would park it goes to the caller."""
        job = registry.find(envelope.job)
        if job is None:
            raise UnknownJob(f"No job is named {envelope.job!r}; import the module that declares it.")
        outcome, error = attempt(job, envelope, self, never)
        if isinstance(error, Later):
            raise refusal("delay", job.name, self, self._fixes["delay"]) from error
        # These are meant for the caller, or for the job that enqueued this one.
        if isinstance(error, KeyboardInterrupt) or (error and any(each.rung for each in deadlines.get())):
            raise error
        if outcome.kind == "discarded":
            log.warning("%s[%s] was discarded: %s", job.name, envelope.id, printable(str(outcome.error)))
        elif outcome.kind == "parked" and outcome.error:
            raise error if error and type(error).__name__ == outcome.error.type else StepError(outcome.error.message)
        elif outcome.kind == "again":
            if error and outcome.error and _endless(job, outcome.envelope, error):
                raise error
            return outcome.envelope
        return None


def _endless(job: Declaration, retry: Envelope, error: BaseException) -> bool:
    index = rules.rule_for(job, error) or 0
    return job.options.retry[index].attempts is None and retry.failures[index] >= _RUNS_OF_AN_UNLIMITED_RULE
