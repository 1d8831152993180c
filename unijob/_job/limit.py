"""Concurrency limits, as they are declared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Never

from unijob._job import checks
from unijob.errors import InvalidOption


@dataclass(frozen=True, init=False)
class Limit:
    """At most `to` runs at once for each key, across all workers and backends.

        @unijob.job(limit=unijob.Limit(to=1, key=lambda account_id: account_id))

    `key` is a function of the job's arguments; without it, all calls share the limit. Jobs with the same `group`
    count together. A job that meets the limit waits, or with `on_conflict="discard"` is dropped as it is sent.
    """

    to: int
    key: Callable[..., object] | None
    group: str | None
    on_conflict: Literal["wait", "discard"]

    def __init__(
        self,
        to: int = 1,
        *,
        key: Callable[..., object] | None = None,
        group: str | None = None,
        on_conflict: Literal["wait", "discard"] = "wait",
        **misspelt: Never,
    ) -> None:
        checks.known(misspelt, self.__dataclass_fields__, "Limit")
        if type(to) is not int or to < 1:
            raise InvalidOption(f"to={to!r} is how many may run at once; give 1 or more.")
        if on_conflict not in ("wait", "discard"):
            raise InvalidOption(f"on_conflict={on_conflict!r} is not known; give 'wait' or 'discard'.")
        vars(self).update(to=to, key=checks.key(key), group=checks.group(group), on_conflict=on_conflict)
