"""Storing the progress that a job reports: at most once a second, and never in the job's way."""

import logging
import math
import threading
from collections.abc import Callable
from typing import Any

from unijob._job.run import Report

log = logging.getLogger("unijob")

_EVERY = 1.0
_LONGEST_MESSAGE = 1000


class Reporter:
    def __init__(self, job: str, write: Callable[[Report], None]) -> None:
        self._job, self._write = job, write
        self._latest: tuple[Any, Any, Any] | None = None
        self._thread: threading.Thread | None = None
        self._complained = False

    def __call__(self, done: object, total: object, message: object) -> None:
        self._latest = done, total, message
        if not self._thread:
            self._ended = threading.Event()
            self._thread = threading.Thread(target=self._keep_writing, name="unijob: progress", daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Store the last report."""
        if self._thread and self._thread.is_alive():
            self._ended.set()
            self._thread.join()

    def _keep_writing(self) -> None:
        written, ended = None, False
        while True:
            latest = self._latest
            if latest and latest is not written and self._store(*latest):
                written = latest
            if ended:
                return
            ended = self._ended.wait(_EVERY)

    def _store(self, done: Any, total: Any, message: Any) -> bool:
        try:
            text = None if message is None else str(message)[:_LONGEST_MESSAGE].encode(errors="replace").decode()
            self._write(Report(_number(done), None if total is None else _number(total), text))
        except Exception as error:
            if not self._complained:
                log.warning("The progress of %s is not stored. %s", self._job, error)
            self._complained = True
            return False
        return True


def _number(value: Any) -> float:
    if isinstance(value, str) or not math.isfinite(value):
        raise ValueError("report() takes done and total as finite numbers.")
    return value if type(value) is int else float(value)
