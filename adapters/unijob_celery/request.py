"""Celery's handle on a running job, in the main process of a host's worker.

Celery acknowledges a task that its hard limit kills or that a spawned child does not know, runs one that kills its
process again without end, and applies the host's time limits to every task.
"""

import contextlib
import os
import signal
from typing import Any

from billiard.exceptions import TimeLimitExceeded, WorkerLostError
from celery.exceptions import NotRegistered

from unijob.adapter import DEFAULT_QUEUE, JobFailed, log_failure, report_death
from unijob.errors import UnijobError
from unijob_celery.compat import RequestWithoutHostsLimits
from unijob_celery.watchdog import has_killed


class Request(RequestWithoutHostsLimits):
    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> None:
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        if isinstance(error, TimeLimitExceeded) and self.worker_pid not in (None, os.getpid()):
            with contextlib.suppress(ProcessLookupError):  # Celery would do it only after the retry is sent
                os.kill(self.worker_pid, signal.SIGKILL)
        if isinstance(error, TimeLimitExceeded | WorkerLostError | NotRegistered) and not self.acknowledged:
            self._settle(timed_out=isinstance(error, TimeLimitExceeded) or has_killed(self.worker_pid))
        super().on_failure(exc_info, send_failed_event, return_ok)

    def _settle(self, *, timed_out: bool) -> None:
        tasks = self.task.unijob_tasks
        try:
            if (payload := tasks.payload(self)) is None:
                return
            report_death(tasks.adapter, payload, DEFAULT_QUEUE, timed_out=timed_out)
        except JobFailed as failed:
            log_failure(failed)
        except UnijobError:
            self.reject(requeue=True)
        self.acknowledge()
