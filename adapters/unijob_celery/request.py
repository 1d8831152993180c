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


class JobRequest(RequestWithoutHostsLimits):
    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> None:
        error = getattr(exc_info.exception, "exc", exc_info.exception)  # billiard may have wrapped it
        hit_hard_limit = isinstance(error, TimeLimitExceeded)
        if hit_hard_limit and self.worker_pid not in (None, os.getpid()):
            with contextlib.suppress(ProcessLookupError):  # Celery would do it only after the retry is sent
                os.kill(self.worker_pid, signal.SIGKILL)
        child_gave_no_outcome = isinstance(error, TimeLimitExceeded | WorkerLostError | NotRegistered)
        if child_gave_no_outcome and not self.acknowledged:
            self._settle(timed_out=hit_hard_limit or has_killed(self.worker_pid))
        super().on_failure(exc_info, send_failed_event, return_ok)

    def _settle(self, *, timed_out: bool) -> None:
        """Store the job's retry or its record, and then acknowledge. If that fails, give the message back."""
        tasks = self.task.unijob_tasks
        try:
            payload = tasks.payload(self)
            if payload is None:
                return
            report_death(tasks.adapter, payload, DEFAULT_QUEUE, timed_out=timed_out)
        except JobFailed as failed:
            log_failure(failed)
        except UnijobError:
            self.reject(requeue=True)
        self.acknowledge()  # after a rejection, this does nothing
