"""What becomes of a job after a delivery."""

from typing import Literal

import msgspec

from unijob._wire.envelope import Envelope
from unijob._wire.parked import Failure


class Outcome(msgspec.Struct, frozen=True):
    """`envelope` is the one to send again, for "again", and otherwise the one that was delivered."""

    kind: Literal["succeeded", "again", "discarded", "parked"]
    envelope: Envelope
    error: Failure | None = None

    def __str__(self) -> str:
        if self.kind != "again":
            return self.kind
        run_at = self.envelope.run_at
        return f"runs again {f'at {run_at:%Y-%m-%d %H:%M:%S} UTC' if run_at else 'now'}"
