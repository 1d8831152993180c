"""What stands around the life of each process that runs jobs."""

import atexit
from contextlib import ExitStack

from unijob._fork import PerProcess
from unijob._middleware import installed


def _start() -> ExitStack:
    with ExitStack() as entered:
        for middleware in installed():
            entered.enter_context(middleware.in_job_process())
        atexit.register(leave)
        return entered.pop_all()


_entered = PerProcess(_start)


def enter() -> None:
    """Call it before this process runs a job. Only the first call does anything."""
    _entered.get()


def leave() -> None:
    """Call it before this process exits. A forked child does not leave what its parent has entered."""
    if entered := _entered.peek():
        entered.close()
