"""`unijob.schedule`, and the schedules that are declared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Never

from unijob._clock import Duration
from unijob._enqueue.prepared import Prepared
from unijob._features.schedules.triggers import Cron, Every, timetable
from unijob._job import checks
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope
from unijob.errors import ConfigurationError, InvalidArguments, InvalidOption


@dataclass(frozen=True)
class Schedule:
    name: str
    prepared: Prepared
    timetable: Every | Cron

    @property
    def job(self) -> str:
        return self.prepared.job.name

    @property
    def gist(self) -> object:
        """This is equal for two declarations of the same schedule."""
        return self.prepared.job.name, bytes(self.prepared.arguments), self.prepared.using, self.timetable


@dataclass(frozen=True)
class HostSchedule:
    """A bridged host's periodic task. The host makes a new message for each tick."""

    name: str
    job: str
    timetable: Cron
    send: Callable[[str, float | None], Envelope | None]
    """It takes the job's id and the tick, which is None for a run on request."""

    @property
    def gist(self) -> object:
        return self.job, self.timetable


AnySchedule = Schedule | HostSchedule


@dataclass
class _Declared:
    by_name: dict[str, AnySchedule] = field(default_factory=dict)


def declared() -> dict[str, AnySchedule]:
    return runtime[_Declared].by_name


def schedule(
    name: str,
    job: Prepared,
    *,
    cron: str | None = None,
    every: Duration | None = None,
    timezone: str | tzinfo | None = None,
    **misspelt: Never,
) -> None:
    """Enqueue a call at each tick: once, however many workers there are. This needs no configuration.

        unijob.schedule("nightly", cleanup.prepare(days=30), cron="30 2 * * *", timezone="Europe/Berlin")

    The zone is UTC unless given. After downtime only the latest missed tick runs, and a new schedule starts with its
    next one.
    """
    checks.known(misspelt, ("cron", "every", "timezone"), "schedule")
    if not isinstance(name, str) or not 0 < len(name) <= 200:
        raise InvalidOption('A schedule starts with its name, of up to 200 characters: schedule("nightly", ...).')
    if not isinstance(job, Prepared):
        raise InvalidArguments(f"The schedule {name!r} takes job.prepare(...), and was given a {type(job).__name__}.")
    if job.takes_previous:
        raise InvalidArguments(f"The schedule {name!r} has no value for unijob.PREVIOUS; that is for chains.")
    try:
        if job.wait_until:
            raise InvalidOption("wait_until names one moment; the schedule says when the job runs.")
        new = Schedule(name, job, timetable(cron, every, timezone))
    except InvalidOption as error:
        raise InvalidOption(f"The schedule {name!r}: {error}") from None
    declare(new)


def declare(new: AnySchedule) -> None:
    earlier = declared().get(new.name, new)
    if earlier.gist != new.gist:  # the same one comes twice when its module also runs as __main__
        raise ConfigurationError(f"Two different schedules are named {new.name!r}; give each its own name.")
    declared()[new.name] = new
