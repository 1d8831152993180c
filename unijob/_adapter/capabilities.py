"""What a set-up can honour, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal


class TimeoutLevel(IntEnum):
    """How firmly a timeout stops a job. Only NONE refuses one."""

    NONE = 0
    PYTHON = 1  # stops Python code, but not a blocking call
    INTERRUPTS = 2  # interrupts sleeps and sockets too
    KILLS = 3  # and kills a job that runs on


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The options that an adapter honours."""

    queue: bool = True
    priority: bool = True
    delay: bool = True
    retry: bool = True
    timeout: TimeoutLevel = TimeoutLevel.KILLS
    """This is the least that any of its workers does."""
    queue_order: Literal["fair", "strict"] | None = None
    """Whether a worker's queues take turns or run in the order given, where the adapter can promise either."""
    usual_worker_reads: bool = True
    """Whether the host's usual worker reads this queue. If not, a job whose queue is optional stays out of it."""
    skips_delays: bool = False
    """Whether the host runs its own delayed tasks at once, as an eager Celery does. Every delay is then optional."""
    fixes: Mapping[str, str] = field(default_factory=dict)
    """For an option that it lacks, this holds a sentence on the setting that would give it."""
    supplied: frozenset[str] = frozenset({"timeout", "retry"})
    """These options come from unijob, and not from the backend itself."""
