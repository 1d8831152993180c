"""What was seen to happen, by the jobs, their callers and the broker. All times are seconds since the story began."""

import math
from dataclasses import dataclass, field

from simulation.scheduler import scheduler
from simulation.stories import Call, EnqueueFlow, Job


@dataclass
class Run:
    began: float
    queue: str
    tenant: str | None
    previous: object
    process: object
    ended: float = math.inf
    how: str = "runs"
    """Or else: succeeded, failed, postponed, cancelled, cut off."""


@dataclass
class Discard:
    """unijob said that a call was discarded. It decided that at some time from `judged_from` on."""

    judged_from: float
    at: float
    expired: bool


@dataclass
class Life:
    """All that became of one call."""

    call: Call
    job: Job
    flow: EnqueueFlow | None = None
    id: str | None = None
    called: float | None = None
    answered: float | None = None
    answer: str | None = None
    """What its caller was told: accepted, dropped or refused. A caller that was killed is told nothing."""
    sent: float | None = None
    """When the broker first took it."""
    sender_knew_it: bool = True
    """During a rename, a flow's member may be sent by a worker that has never heard of the job or its options."""
    expires: float = math.inf
    runs: list[Run] = field(default_factory=list)
    cut_offs: list[float] = field(default_factory=list)
    """Each time that a death or a lost confirmation left it in doubt, so that it may come twice."""
    discards: list[Discard] = field(default_factory=list)
    parkings: list[tuple[float, str]] = field(default_factory=list)
    """When it was parked, and the type of the error."""
    revivals: list[float] = field(default_factory=list)
    result: str | None = None

    @property
    def succeeded(self):
        """When it first did, or never."""
        return min((run.ended for run in self.runs if run.how == "succeeded"), default=math.inf)

    @property
    def is_parked(self):
        return len(self.parkings) > len(self.revivals)

    def __str__(self):
        return self.call.label


@dataclass
class Order:
    """An operator's command. One that raised, or was killed, is never `done`, but may have taken effect."""

    verb: str
    target: str
    given: float
    done: float = math.inf
    over: float = math.inf


@dataclass
class History:
    lives: dict[str, Life]
    flow_answers: dict[str, str] = field(default_factory=dict)
    flow_results: dict[str, str] = field(default_factory=dict)
    orders: list[Order] = field(default_factory=list)
    store_troubles: list[tuple[float, float]] = field(default_factory=list)
    downtimes: list[tuple[float, float]] = field(default_factory=list)
    faults: list[float] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def note(self, text):
        self.lines.append(f"{scheduler.now:10.3f}  {scheduler.process.name:9} {text}")
