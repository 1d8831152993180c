"""Trying again when a SQL database has undone a statement for a rival's sake, as a serializable one often does."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SQL_STATES = ("40001", "40P01")  # a serialization failure, and PostgreSQL's deadlock
_MYSQL_DEADLOCK = 1213
_PATIENCE = 2.5  # less than a caller of the store waits
_LONGEST_PAUSE = 0.05


def retrying_conflicts(work: Callable[[], T]) -> T:
    """`work` has to be safe to repeat after any of its statements was undone."""
    give_up = time.monotonic() + _PATIENCE
    pause = 0.001
    while True:
        try:
            return work()
        except Exception as error:
            if not _is_conflict(error) or time.monotonic() > give_up:
                raise
        time.sleep(random.uniform(0, pause))
        pause = min(2 * pause, _LONGEST_PAUSE)


def _is_conflict(error: BaseException | None) -> bool:
    """Django and SQLAlchemy both raise their own error from the driver's."""
    while error:
        state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        if state in _SQL_STATES or error.args[:1] == (_MYSQL_DEADLOCK,):
            return True
        error = error.__cause__
    return False
