"""Keeping what a job does to its process from the worker, and from the next job."""

import os
import sys
import threading
import traceback
from contextlib import suppress
from typing import NoReturn


def end_forked_child(error: BaseException | None) -> NoReturn:
    """End it as a program would end, before it can run hooks or report an outcome."""
    code = error.code if isinstance(error, SystemExit) else int(error is not None)
    with suppress(Exception):
        if not isinstance(error, SystemExit | None):
            traceback.print_exception(error)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit((code or 0) if isinstance(code, int | None) else 1)


def current_directory() -> str | None:
    """Only the main thread undoes a job's `os.chdir`, since on another that could undo a neighbour's."""
    try:
        return os.getcwd() if threading.current_thread() is threading.main_thread() else None
    except OSError:  # it has been deleted
        return None


def return_to(directory: str | None) -> None:
    if directory and current_directory() != directory:
        with suppress(OSError):
            os.chdir(directory)
