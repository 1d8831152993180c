"""Rate limits, as they are declared."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Never

from unijob._clock import Duration, duration
from unijob._job import checks
from unijob.errors import InvalidOption


@dataclass(frozen=True, init=False)
class Rate:
    """At most `n` starts in each `per` for each key, across all workers and backends. Retries count.

        @unijob.job(rate=unijob.Rate(10, per=1, key=lambda account_id: account_id))

    Starts are `per / n` apart. After a quiet time, `burst` of them may come at once. `key` and `group` are as for
    `Limit`.
    """

    n: int
    per: timedelta
    key: Callable[..., object] | None
    group: str | None
    burst: int

    def __init__(
        self,
        n: int,
        per: Duration = 1,
        *,
        key: Callable[..., object] | None = None,
        group: str | None = None,
        burst: int = 1,
        **misspelt: Never,
    ) -> None:
        checks.known(misspelt, self.__dataclass_fields__, "Rate")
        if type(n) is not int or n < 1:
            raise InvalidOption(f"Rate({n!r}) is not a number of starts; give 1 or more, as in Rate(10, per=60).")
        if not (period := duration("per", per)):
            raise InvalidOption(f"per={per!r} limits nothing; give more than 0 seconds.")
        if type(burst) is not int or burst < 1:
            raise InvalidOption(f"burst={burst!r} is how many may start at once; give 1 or more.")
        vars(self).update(n=n, per=period, key=checks.key(key), group=checks.group(group), burst=burst)

    @property
    def interval(self) -> float:
        """The seconds between two starts."""
        return self.per.total_seconds() / self.n
