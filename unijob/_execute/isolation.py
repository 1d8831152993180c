"""Keeping what a job does to its process from the worker, and from the next job."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn


class ForksEndHere:
    """Ends a child that the job forked as a program would end, before it can run hooks or report an outcome."""

    def __enter__(self) -> None:
        self._pid = os.getpid()

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if os.getpid() != self._pid:
            _exit(error)


def _exit(error: BaseException | None) -> NoReturn:
    code = error.code if isinstance(error, SystemExit) else int(error is not None)
    with suppress(Exception):
        if not isinstance(error, SystemExit | None):
            traceback.print_exception(error)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit((code or 0) if isinstance(code, int | None) else 1)


@contextmanager
def same_directory() -> Iterator[None]:
    """Undo a job's `os.chdir`. Only the main thread does, since on another it could undo a neighbour's."""
    directory = None
    with suppress(OSError):  # it has been deleted
        directory = os.getcwd() if threading.current_thread() is threading.main_thread() else None
    try:
        yield
    finally:
        with suppress(OSError):
            if directory:
                os.chdir(directory)
