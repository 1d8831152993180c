"""When a schedule's ticks are, in seconds since the epoch."""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from unijob._clock import duration
from unijob.errors import InvalidOption, suggestion

_SHORTEST = timedelta(seconds=0.1)
_FIELDS = (range(60), range(24), range(1, 32), range(1, 13), range(7))
_WINDOWS = (3600, 86_400, 32 * 86_400, math.inf)


@dataclass(frozen=True)
class Every:
    """It ticks at the multiples of its length, so that all workers agree, and a restart shifts nothing."""

    milliseconds: int

    def after(self, moment: float) -> float:
        return (round(moment * 1000) // self.milliseconds + 1) * self.milliseconds / 1000

    def latest(self, since: float, now: float) -> float | None:
        tick = int(now * 1000) // self.milliseconds * self.milliseconds / 1000
        return tick if tick > since else None

    def __str__(self) -> str:
        return f"every {self.milliseconds / 1000:.10g} s"


@dataclass(frozen=True)
class Cron:
    expression: str
    zone: tzinfo | None
    """None is the machine's own, which only a bridged host may go by."""

    def after(self, moment: float) -> float:
        return next(self._ticks(moment), math.inf)

    def latest(self, since: float, now: float) -> float | None:
        for window in _WINDOWS:  # so that a long downtime is not gone through tick by tick
            start = max(since, now - window)
            ticks = list(takewhile(lambda tick: tick <= now, self._ticks(start)))
            if ticks or start == since:
                break
        return ticks[-1] if ticks else None

    def _ticks(self, after: float) -> Iterator[float]:
        from cronsim import CronSim

        ticks = map(datetime.timestamp, CronSim(self.expression, datetime.fromtimestamp(after, self.zone)))
        return (tick for tick in ticks if tick > after)  # in a repeated hour, it starts from the first pass

    def __str__(self) -> str:
        return f"{self.expression} ({self.zone or 'local time'})"


def covering(times: Sequence[Collection[int]], zone: str | None) -> Cron:
    """Make a timetable with at least the ticks of a host's crontab. Without `times`, that is every minute."""
    fields = ["*"] * len(_FIELDS)
    for position, values in enumerate(times):
        if not set(values) >= set(_FIELDS[position]):
            fields[position] = ",".join(map(str, sorted(values)))
    if fields[2] != "*":  # cron would take the day or the weekday, where the host needs both
        fields[4] = "*"
    return Cron(" ".join(fields), UTC if zone == "UTC" else None)


def timetable(cron: object, every: object, zone: object) -> Every | Cron:
    if (cron is None) == (every is None):
        raise InvalidOption('give either cron="30 2 * * *" or every=SECONDS.')
    if cron is not None:
        return _cron(cron, _zone(zone))
    if zone is not None:
        raise InvalidOption("every counts real seconds, and has no time zone. For a time of day, use cron.")
    length = duration("every", every)
    if length < _SHORTEST:
        raise InvalidOption(f"every={every!r} is too short; give {_SHORTEST.total_seconds()} s or more.")
    return Every(round(length.total_seconds() * 1000))


def _cron(text: object, zone: tzinfo) -> Cron:
    from cronsim import CronSimError

    fields = text.split() if isinstance(text, str) else []
    if len(fields) != 5:
        raise InvalidOption(
            f'cron={text!r} needs five fields: minute, hour, day, month and weekday, as in "30 2 * * *".'
        )
    cron = Cron(" ".join(fields), zone)
    try:
        if cron.after(time.time()) == math.inf:
            raise CronSimError("it never comes")
    except CronSimError as error:
        raise InvalidOption(f"cron={text!r} cannot be used: {error}.") from None
    return cron


def _zone(zone: object) -> tzinfo:
    if zone is None or isinstance(zone, tzinfo):
        return zone or UTC
    try:
        return ZoneInfo(str(zone).strip())
    except (ZoneInfoNotFoundError, ValueError, OSError):
        hint = suggestion(str(zone), available_timezones())
        raise InvalidOption(
            f'timezone={zone!r} is not known.{hint} Give an IANA name, such as "Europe/Berlin".'
        ) from None
