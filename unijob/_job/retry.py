"""Retry rules."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, Never

from unijob._clock import LONGEST, Duration, duration
from unijob._job import checks
from unijob.errors import InvalidOption

ErrorClasses = type[BaseException] | tuple[type[BaseException], ...]

# Its own source, so that jobs which seed `random` don't all come back at the same moment.
_chance = random.SystemRandom()


@dataclass(frozen=True, init=False)
class Retry:
    """A rule for running a failed job again.

        @unijob.job(retry=unijob.Retry(on=ConnectionError, attempts=3, wait=10))

    `on` is every error and timeouts unless given. `attempts` counts the first run, and None is unlimited. `wait` is
    a duration or a function of this rule's failure count (from 1) and the error; unless given it is n⁴ + 2 seconds.
    `jitter` lengthens a wait by up to that fraction. `queue` and `priority` move the retries. `then` says what
    happens when the attempts run out.
    """

    on: tuple[type[BaseException], ...]
    attempts: int | None
    wait: timedelta | Callable[[int, Any], Duration] | None
    jitter: float
    queue: str | None
    priority: int | None
    then: Literal["park", "discard"]

    def __init__(
        self,
        on: ErrorClasses = BaseException,
        *,
        attempts: int | None = 5,
        wait: Duration | Callable[[int, Any], Duration] | None = None,
        jitter: float = 0.15,
        queue: str | None = None,
        priority: int | None = None,
        then: Literal["park", "discard"] = "park",
        **misspelt: Never,
    ) -> None:
        checks.known(misspelt, self.__dataclass_fields__, "Retry")
        if attempts is not None and (type(attempts) is not int or attempts < 1):
            raise InvalidOption(f"attempts={attempts!r} counts the first run; give 1 or more, or None for no limit.")
        if not isinstance(jitter, int | float) or not 0 <= jitter <= 1:
            raise InvalidOption(f"jitter={jitter!r} is a fraction of the wait; give a number from 0 to 1.")
        if then not in ("park", "discard"):
            raise InvalidOption(f"then={then!r} is not known; give 'park' or 'discard'.")
        if callable(wait) and not checks.accepts(wait, 1, None):
            raise InvalidOption("wait is called with the failure's number and the error; write lambda n, error: ...")
        vars(self).update(
            on=checks.error_classes("on", on),
            attempts=attempts,
            wait=wait if wait is None or callable(wait) else duration("wait", wait),
            jitter=jitter,
            queue=None if queue is None else checks.queue(queue),
            priority=None if priority is None else checks.priority(priority),
            then=then,
        )

    def wait_after(self, failures: int, error: BaseException) -> timedelta:
        """How long to wait after this rule's nth failure, with jitter."""
        if self.wait is None:
            wait = timedelta(seconds=min(failures**4 + 2, LONGEST.total_seconds()))
        else:
            wait = duration("wait", self.wait(failures, error)) if callable(self.wait) else self.wait
        return wait * (1 + self.jitter * _chance.random())
