"""What the worker's main loop tells its probes."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass
class Health:
    phase: Literal["starting", "working", "stopping"] = "starting"
    turned_at: float = math.inf
    """When its loop last turned, by `time.monotonic`. Starting and stopping have limits of their own."""
    hindrance: str | None = None
    """Why it can start no job just now, however idle it is."""
