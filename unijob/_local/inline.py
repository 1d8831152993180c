"""`inline://`: the whole path, in the caller."""

import logging
from collections.abc import Sequence

from unijob._config import registry
from unijob._run import rules
from unijob._run.current import Later
from unijob._run.deadline import GREEN_FIX, deadlines, timeout_level
from unijob._run.delivery import printable
from unijob._run.perform import perform
from unijob._seam.base import Adapter
from unijob._seam.capabilities import Capabilities
from unijob._seam.url import BackendURL
from unijob._send.refusal import refusal
from unijob._wire.envelope import Envelope
from unijob._wire.parked import Parked
from unijob.errors import ConfigurationError, JobTimeout, UnknownJob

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
        try:
            perform(job, envelope)
        except KeyboardInterrupt:
            raise
        except Later as later:
            raise refusal("delay", job.name, self, self._fixes["delay"]) from later
        except BaseException as error:
            if isinstance(error, JobTimeout) and any(each.rung for each in deadlines.get()):
                raise  # the timeout of the job that enqueued this one
            outcome = rules.after_error(job, envelope, error, self)
            index = rules.rule_for(job, error)
            if outcome.kind == "again" and index is not None:
                rule = job.options.retry[index]
                if rule.attempts is not None or outcome.envelope.failures[index] < _RUNS_OF_AN_UNLIMITED_RULE:
                    return outcome.envelope
            if outcome.kind != "discarded":
                raise
            log.warning("%s[%s] was discarded: %s", job.name, envelope.id, printable(str(outcome.error)))
        return None
