"""Discarding a job that has not begun its first run in time."""

from collections.abc import Callable

from msgspec.structs import replace

from unijob import _clock
from unijob._job.outcome import Outcome
from unijob._middleware import Execution, Middleware
from unijob._serialization.parked import Failure
from unijob.errors import JobExpired


class Expiry(Middleware):
    envelope_field = "expires_at"

    def around_run(self, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        envelope = execution.envelope
        assert envelope.expires_at
        if envelope.crashes or _clock.now() <= envelope.expires_at:
            return proceed()
        expired = JobExpired(f"it expired at {envelope.expires_at:%Y-%m-%d %H:%M:%S} UTC, before its first run")
        return Outcome("discarded", envelope, Failure.of(expired))

    def amend(self, execution: Execution, outcome: Outcome) -> Outcome:
        """A job that has begun no longer expires. A stopping worker may hand one back that has not."""
        untouched = outcome.kind == "interrupted" and outcome.envelope.resumptions == execution.delivered.resumptions
        if (untouched and not outcome.envelope.alone) or not execution.started:
            return outcome
        return replace(outcome, envelope=outcome.envelope.replace(expires_at=None).versioned())
