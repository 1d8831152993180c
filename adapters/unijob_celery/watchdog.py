"""Killing a prefork child whose job runs on after its timeout.

Celery's hard limit counts from the start of the task, so it would also kill a job that has ended, for its hooks or for
a broker that is slow to take its retry. faulthandler's timer needs no GIL, and what it writes tells the parent why.
"""

import faulthandler
import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def watchdog(seconds: float) -> Iterator[None]:
    """Kill this process if the block lasts longer than so many seconds."""
    report = _report_of(os.getpid())
    report.unlink(missing_ok=True)
    with report.open("xb") as file:
        faulthandler.dump_traceback_later(seconds, file=file, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            report.unlink(missing_ok=True)


def has_killed(pid: int) -> bool:
    """Tell whether the watchdog killed that child, and remove its report."""
    report = _report_of(pid)
    killed = report.exists() and report.stat().st_size > 0
    report.unlink(missing_ok=True)
    return killed


def _report_of(pid: int) -> Path:
    return Path(tempfile.gettempdir(), f"unijob-timeout-{platform.node()}-{pid}")
