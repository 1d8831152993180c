"""The part of a run that its timeout covers: loading the arguments, and the job's function."""

import os
from datetime import timedelta
from typing import Any

from unijob._config.registry import Declaration
from unijob._execute.deadline import CLEAN_UP_TIME, Deadline, Watchdog, deadlines
from unijob._execute.isolation import end_forked_child
from unijob._serialization.envelope import Envelope


class Call:
    def __init__(
        self, job: Declaration, envelope: Envelope, timeout: timedelta | None, watchdog: Watchdog | None
    ) -> None:
        self._job, self._envelope, self._timeout, self._watchdog = job, envelope, timeout, watchdog
        self.deadline: Deadline | None = None
        self._watched: Any = None

    def __enter__(self) -> None:
        """Start the clock. Call the job inside this."""
        self._load, self._pid = self._job.codec.load(self._envelope.arguments), os.getpid()
        if self._timeout:
            self.deadline = Deadline(seconds := self._timeout.total_seconds())
            deadlines.set((*deadlines.get(), self.deadline))
            if self._watchdog:
                self._watched = self._watchdog(seconds + CLEAN_UP_TIME)
                self._watched.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if os.getpid() != self._pid:
            end_forked_child(error)
        if self._watched:
            self._watched.__exit__(None, None, None)

    def __call__(self) -> Any:
        """It may return a coroutine, or raise `NotLoaded` for an async loader. Await that, and call it again."""
        return self.deadline.call(self._call) if self.deadline else self._call()

    def _call(self) -> object:
        args, kwargs = self._load()
        return self._job.function(*args, **kwargs)
