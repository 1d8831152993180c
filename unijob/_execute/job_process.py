"""What stands around the life of each process that runs jobs: the features, and the `around_worker` hooks."""

import inspect
import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from typing import Any

from unijob._compat import at_exit_before_executors
from unijob._fork import PerProcess
from unijob._hooks.hooks import worker_hooks
from unijob._middleware import installed

log = logging.getLogger("unijob")


class _Life:
    """What this process has entered. A forked child has its own, and leaves nothing of its parent's."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.entered = ExitStack()
        self.has_features = False
        self.hooks: list[Callable[..., Any]] = []
        at_exit_before_executors(leave)


_life = PerProcess(_Life)


def enter(*, threaded: bool = False) -> None:
    """Call it before a worker's process runs a job. Only the first call does anything.

    `threaded` says that its jobs will run on other threads than this one.
    """
    life = _life.get()
    with life.lock:
        if not life.has_features:
            for middleware in installed():
                life.entered.enter_context(middleware.in_job_process())
            life.has_features = True
    enter_hooks(threaded=threaded)


def enter_hooks(*, threaded: bool = False, callers_loop: Any = None) -> None:
    """Enter those that this process has not entered yet. One that raises is tried again by the next job."""
    hooks = worker_hooks()
    if not hooks:
        return
    life = _life.get()
    with life.lock:
        for hook in hooks:
            if hook in life.hooks:
                continue
            life.hooks.append(hook)  # first, since the hook may run a job inline
            try:
                life.entered.enter_context(_as_context(hook, threaded, callers_loop))
            except BaseException:
                life.hooks.remove(hook)
                raise


def _as_context(hook: Callable[..., Any], threaded: bool, callers_loop: Any) -> Any:
    if not inspect.isasyncgenfunction(hook):
        return contextmanager(hook)()
    from unijob._execute.async_lifespan import held_on_the_jobs_loop  # asyncio is slow to import

    return held_on_the_jobs_loop(hook, threaded=threaded, callers_loop=callers_loop)


def leave_at_exit() -> None:
    """Call it before registering what has to end first, since exit handlers run from the last to the first."""
    _life.get()


def leave() -> None:
    """Call it where a process that has run jobs ends without Python's exit handlers."""
    life = _life.peek()
    if life is None:
        return
    with life.lock:
        life.hooks, life.has_features = [], False
        try:
            life.entered.close()
        except Exception:
            log.exception("An around_worker hook failed as its process was ending.")
