"""The part of a run that a timeout or a cancel can stop: loading the arguments, and the job's function."""

import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from unijob._config.registry import Declaration
from unijob._execute.deadline import CLEAN_UP_TIME, Deadline, Watchdog, deadlines
from unijob._execute.interrupt import Interrupt
from unijob._execute.isolation import end_forked_child
from unijob._hooks.flushing import flush_soon
from unijob._serialization.loaded import LoadedArguments

T = TypeVar("T")


class Call:
    def __init__(
        self,
        job: Declaration,
        arguments: LoadedArguments,
        interrupt: Interrupt,
        timeout: timedelta | None,
        watchdog: Watchdog | None,
        on_timeout: Callable[[], object] | None,
    ) -> None:
        self._job = job
        self._arguments = arguments
        self.interrupt = interrupt
        self._timeout = timeout
        self._watchdog = watchdog
        self._on_timeout = on_timeout
        self.value: object = None
        """What the job has returned."""
        self.deadline: Deadline | None = None
        self._watched: Any = None
        self._lock = threading.Lock()
        self._thread: int | None = None

    def __enter__(self) -> None:
        """Start the clock. Call the job inside this."""
        self._pid = os.getpid()
        if self._timeout:
            seconds = self._timeout.total_seconds()
            self.deadline = Deadline(seconds, self._on_timeout)
            deadlines.set((*deadlines.get(), self.deadline))
            self._watch(seconds + CLEAN_UP_TIME)
        if self._watchdog:
            self._thread = threading.get_ident()
            self.interrupt.on_request.append(self._kill_soon)

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if os.getpid() != self._pid:
            end_forked_child(error)
        self._thread = None
        with self._lock:
            self._watch(None)
        self.interrupt.on_request.clear()

    def __call__(self) -> Any:
        """It may return a coroutine, or raise `NotLoaded` for an async loader. Await that, and call it again."""
        return self.stoppably(self._call)

    def stoppably(self, function: Callable[[], T]) -> T:
        if self.deadline:
            return self.deadline.call(partial(self.interrupt.call, function))
        return self.interrupt.call(function)

    def extend(self, seconds: float) -> None:
        """Give back time that was not the job's to use."""
        if self.deadline and not (self.deadline.rung or self.interrupt.requested):
            self.deadline.at += seconds
            with self._lock:
                self._watch(max(self.deadline.at - time.monotonic(), 0) + CLEAN_UP_TIME)

    def _call(self) -> object:
        args, kwargs = self._arguments.for_the_call()
        return self._job.function(*args, **kwargs)

    def _watch(self, seconds: float | None) -> None:
        if self._watched:
            self._watched.__exit__(None, None, None)
        self._watched = self._watchdog(seconds) if self._watchdog and seconds else None
        if self._watched:
            self._watched.__enter__()

    def _kill_soon(self) -> None:
        """A request on the job's own thread comes from the job, or from a worker that sees to the kill itself."""
        if self._thread not in (None, threading.get_ident()):
            flush_soon()
            with self._lock:
                if self._thread:
                    self._watch(CLEAN_UP_TIME)
