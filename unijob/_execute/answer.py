"""What the backend is told about a message."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from msgspec import Struct

from unijob.errors import UnijobError

log = logging.getLogger("unijob")

REPORTED = "unijob_reported"
"""The attribute of a log record about a failure that error trackers have had."""


class JobFailed(UnijobError):
    """The run failed, and its retry or its record is safe. Let the backend see this, then acknowledge the message."""

    parked = True
    """Whether it has failed for good. An attempt that is retried, or that a rule discards, is not an error."""
    reported = False
    """Whether error trackers have had the job's own error."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _failed, (f"{type(self).__module__}.{type(self).__name__}", *self.args), vars(self)

    def in_full(self) -> str:
        """With the job's own traceback."""
        return "\n".join([str(self), *getattr(self, "__notes__", [])])


def _failed(path: str, line: str) -> JobFailed:
    return _named_like(path)(line)


@lru_cache(1000)
def _named_like(path: str) -> type[JobFailed]:
    """A subclass with the name of the job's own error, since that is what logs and monitors show and group by."""
    module, _, name = path.rpartition(".")
    return type(name, (JobFailed,), {"__module__": module}) if name.isidentifier() else JobFailed


@contextmanager
def reporting(backends_logger: str) -> Iterator[None]:
    """Around a delivery: only a job that is parked fails in the backend's eyes, and its failure is always logged."""
    try:
        yield
    except JobFailed as failed:
        if not failed.parked or logging.getLogger(backends_logger).disabled:
            log_failure(failed)
        if failed.parked:
            raise


def log_failure(failed: JobFailed) -> None:
    log.disabled = False  # by dictConfig
    level = logging.ERROR if failed.parked else logging.WARNING
    log.log(level, "%s", failed.in_full(), extra={REPORTED: failed.reported})


class NotSettled(UnijobError):
    """The message is still the only copy of the job. Give it back to the broker."""


class Answer(Struct, frozen=True):
    value: object = None
    failure: str | None = None
    """A line for the backend's log."""
    traceback: str = ""
    error_class: str = ""
    """The path of the job's own error, if it had one."""
    parked: bool = True
    unsettled: str | None = None
    """Why the message is to be given back. Otherwise it is to be acknowledged."""

    def result(self) -> object:
        """The job's value, or the error by which a backend learns of a failure."""
        if self.unsettled:
            raise NotSettled(self.unsettled)
        if self.failure:
            failed = _failed(self.error_class, self.failure)
            failed.parked, failed.reported = self.parked, bool(self.error_class)
            if self.traceback:
                failed.add_note(self.traceback)
            raise failed
        return self.value
