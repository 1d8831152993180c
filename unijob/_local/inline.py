"""`inline://`: the whole path, in the caller."""

import logging
from collections.abc import Sequence

from unijob._config import registry
from unijob._run import rules
from unijob._run.current import Later
from unijob._run.deadline import can_interrupt, deadlines
from unijob._run.delivery import printable
from unijob._run.perform import perform
from unijob._seam.base import Adapter
from unijob._seam.capabilities import Capabilities, TimeoutLevel
from unijob._seam.url import BackendURL
from unijob._send.refusal import refusal
from unijob._wire.envelope import Envelope
from unijob._wire.parked import Parked
from unijob.errors import ConfigurationError, JobTimeout, UnknownJob

log = logging.getLogger("unijob")

_RUNS_OF_AN_UNLIMITED_RULE = 5
_FIXES = {"delay": "Inline jobs run at once; configure thread:// or a broker, such as huey+sqlite:///jobs.db."}


class InlineAdapter(Adapter):
    name = "inline://"
    batch_size = 1  # so that enqueue_all knows which job raised

    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        if url.location.strip("/"):
            raise ConfigurationError("inline:// takes no host, path or options; write just inline://")

    def capabilities(self, queue: str) -> Capabilities:
        level = TimeoutLevel.INTERRUPTS if can_interrupt() else TimeoutLevel.PYTHON
        return Capabilities(delay=False, timeout=level, fixes=_FIXES)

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
            raise refusal("delay", job.name, envelope.queue, self) from later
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
