"""Keeping what a job does to its process from the worker, and from the next job."""

import os
import sys
import threading
import traceback
from contextlib import suppress
from typing import NoReturn


def end_forked_child(error: BaseException | None) -> NoReturn:
    """End it as a program would end, before it can run hooks or report an outcome."""
    status = 0 if error is None else 1
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        status = error.code or 0
    with suppress(Exception):
        if isinstance(error, SystemExit):
            if not isinstance(error.code, int | None):
                print(error.code, file=sys.stderr)
        elif error is not None:
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def current_directory() -> str | None:
    """Only the main thread undoes a job's `os.chdir`, since on another that could undo a neighbour's."""
    try:
        return os.getcwd() if threading.current_thread() is threading.main_thread() else None
    except OSError:  # it has been deleted
        return None


def return_to(directory: str | None) -> None:
    if not directory:
        return
    try:  # noqa: SIM105 (`suppress` is slower, and this runs for every job)
        os.chdir(directory)
    except OSError:
        pass
