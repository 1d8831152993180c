"""The places at which a test has asked for a job to be stopped."""

from dataclasses import dataclass
from typing import Any

from unijob._execute.step_log import StepLog

ANY_CURSOR: Any = object()


@dataclass
class Interruption:
    job: str
    step: str
    after_the_step: bool
    """Whether the job stops between this step and the next. Otherwise it stops at a checkpoint inside the step."""
    cursor: Any = ANY_CURSOR

    def is_reached(self, steps: StepLog) -> bool:
        if steps.position is None:
            return self.after_the_step and steps.last_finished == self.step
        step, cursor = steps.position
        if self.after_the_step or step != self.step:
            return False
        return self.cursor is ANY_CURSOR or self.cursor == cursor

    def __str__(self) -> str:
        if self.after_the_step:
            return f"after a step {self.step!r}"
        if self.cursor is ANY_CURSOR:
            return f"in a step {self.step!r}"
        return f"in a step {self.step!r} at the cursor {self.cursor!r}"
