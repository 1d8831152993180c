"""Time: the one clock that the core reads, and durations as users give them."""

import time
from datetime import UTC, datetime, timedelta
from numbers import Real

from unijob._real_time import real_datetime
from unijob._runtime import runtime
from unijob.errors import InvalidOption

Duration = float | timedelta

LONGEST = timedelta(days=36_500)


class Clock:
    ahead = timedelta()
    """How far a test has moved it."""
    skips_waits = False
    """Whether `sleep` moves it on at once, so that a test need not wait."""


def now() -> datetime:
    ahead = runtime[Clock].ahead
    moment = real_datetime(datetime.now(UTC))
    return moment + ahead if ahead else moment


def sleep(seconds: float) -> None:
    """Wait until `now` is so much later."""
    if seconds <= 0:
        return
    clock = runtime[Clock]
    if clock.skips_waits:
        clock.ahead += timedelta(seconds=seconds)
    else:
        time.sleep(seconds)


def duration(option: str, value: object) -> timedelta:
    """Read seconds or a timedelta, from zero to a hundred years."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, Real) and not isinstance(value, bool):
        seconds = value if isinstance(value, int) else float(value)
    else:
        hint = " For a point in time, use wait_until." if isinstance(value, datetime) else ""
        raise InvalidOption(f"{option}={value!r} is not a duration; give a number of seconds or a timedelta.{hint}")
    if not 0 <= seconds <= LONGEST.total_seconds():
        raise InvalidOption(f"{option}={value!r} is out of range; give a duration from 0 seconds to 100 years.")
    return timedelta(seconds=seconds)
