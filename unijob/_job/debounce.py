"""Debouncing, as it is declared."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Never

from unijob._clock import Duration, duration
from unijob._job import checks
from unijob.errors import InvalidOption


@dataclass(frozen=True, init=False)
class Debounce:
    """Run only the last of a series of calls, once none has come for `wait`.

        @unijob.job(debounce=unijob.Debounce(5, key=lambda page, text: page, max_wait=60))

    `key` is a function of the job's arguments; without it, calls with equal arguments are one series. With
    `max_wait`, a series that never pauses still gets a run that long after its first call.
    """

    wait: timedelta
    key: Callable[..., object] | None
    max_wait: timedelta | None

    def __init__(
        self,
        wait: Duration,
        *,
        key: Callable[..., object] | None = None,
        max_wait: Duration | None = None,
        **misspelt: Never,
    ) -> None:
        checks.known(misspelt, self.__dataclass_fields__, "Debounce")
        quiet, most = duration("wait", wait), None if max_wait is None else duration("max_wait", max_wait)
        if most is not None and (most < quiet or not most):
            raise InvalidOption(f"max_wait={max_wait!r} is too short; give at least the wait, or None for no limit.")
        vars(self).update(wait=quiet, key=checks.key(key), max_wait=most)
