"""What a set-up can honour, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum


class TimeoutLevel(IntEnum):
    """How firmly a timeout stops a job. Only NONE refuses one."""

    NONE = 0
    PYTHON = 1  # stops Python code, but not a blocking call
    INTERRUPTS = 2  # interrupts sleeps and sockets too
    KILLS = 3  # and kills a job that runs on


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The options that an adapter honours. `fixes` says, for one that it lacks, what would give it."""

    queue: bool = True
    priority: bool = True
    delay: bool = True
    retry: bool = True
    timeout: TimeoutLevel = TimeoutLevel.KILLS
    fixes: Mapping[str, str] = field(default_factory=dict)
