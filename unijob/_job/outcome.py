"""What becomes of a job after a delivery."""

from typing import Any, Literal

from msgspec import Struct

from unijob._serialization.envelope import Envelope
from unijob._serialization.loaded import LoadedArguments
from unijob._serialization.parked import Failure

Kind = Literal["succeeded", "retried", "postponed", "blocked", "interrupted", "discarded", "cancelled", "parked"]


class Outcome(Struct, frozen=True):
    """`envelope` is the one to send again or to park. `exception` and `value` are there only in the job's process."""

    kind: Kind
    envelope: Envelope
    error: Failure | None = None
    exception: BaseException | None = None
    value: object = None
    result: str | Failure | None = None
    """With `keep_result` or in a flow, the value as it is encoded, or why it is not."""
    unsettled: str | None = None
    """Why the message goes back to its queue as it is. Then nothing else is stored."""
    repeated: bool = False
    """Whether it is discarded only because this job has ended before."""
    front: bool = False
    """Whether it runs again ahead of its queue, because it has had its turn."""
    never_began: bool = False
    """Whether it runs again although its function was not called, as when its worker was stopping."""
    host_knows: bool = False
    """For a bridged task, whether its host has seen this outcome, and so has stored and reported it."""
    arguments: LoadedArguments | None = None
    """With `exception`, those of the run."""
    scopes: Any = None
    """With `exception`, what an error tracker has collected during the run."""

    @staticmethod
    def of(kind: Kind, envelope: Envelope, error: BaseException) -> "Outcome":
        return Outcome(kind, envelope, Failure.of(error), error)

    @staticmethod
    def given_back(envelope: Envelope, reason: str) -> "Outcome":
        return Outcome("interrupted", envelope, unsettled=reason)

    @property
    def runs_again(self) -> bool:
        return self.kind in ("retried", "postponed", "interrupted")

    def __str__(self) -> str:
        if not self.runs_again:
            return self.kind
        run_at = self.envelope.run_at
        return f"runs again {f'at {run_at:%Y-%m-%d %H:%M:%S} UTC' if run_at else 'now'}"
