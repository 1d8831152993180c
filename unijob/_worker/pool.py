"""The job processes of one worker.

The backend's worker holds each message in a thread and runs no job code, so it stays able to acknowledge, to renew
leases and to answer heartbeats, whatever a job does. That is also what lets a timeout kill a job on every backend.
"""

import logging
import os
import resource
import threading
from contextlib import suppress
from dataclasses import replace

import msgspec

from unijob._adapter.base import Adapter
from unijob._config.registry import Declaration
from unijob._execute import rules
from unijob._execute.interrupt import Interrupt
from unijob._job.outcome import Outcome
from unijob._serialization.envelope import Envelope
from unijob._worker.messages import Start, decode_outcome
from unijob._worker.slot import Died, Slot
from unijob._worker.supervisor import Retirement, Supervisor
from unijob.errors import ConfigurationError

log = logging.getLogger("unijob")

_ALONE_AT_ONCE = 4  # or as many as there are processes, if those are more
_FILES_A_SLOT = 8  # its socket in each process that is retiring too, and its connections


class Pool:
    def __init__(self, start: Start, size: int, retirement: Retirement, stopping: threading.Event) -> None:
        self._stopping = stopping
        self._aborted = False
        self._stop_pipe, self._stop_notice = os.pipe()  # readable once the worker is stopping
        self._usual = self._alone = Supervisor(start, size, retirement, self._stop_pipe, stopping)
        if start.threads > 1:
            most = max(size, _ALONE_AT_ONCE)
            self._alone = Supervisor(replace(start, threads=1), most, retirement, self._stop_pipe, stopping, spare=True)
        _allow_open_files(size * start.threads * _FILES_A_SLOT)

    @property
    def broken(self) -> ConfigurationError | None:
        return self._usual.broken or self._alone.broken

    def start(self) -> None:
        self._usual.start()

    def run(self, job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
        # A job may take down its whole worker, and then it comes back with nothing but a count.
        supervisor = self._alone if envelope.alone or envelope.crashes > 1 else self._usual
        if not (slot := supervisor.acquire()):
            return Outcome.given_back(envelope, str(self.broken or "The worker is stopping, so this job goes back."))
        shared, envelope = supervisor is not self._alone, envelope.replace(alone=False) if envelope.alone else envelope
        try:
            with Interrupt(envelope) as interrupt:
                answer = slot.ask(envelope.dumps().encode(), interrupt, supervisor.while_stuck)
            outcome = decode_outcome(answer, envelope)
            if outcome.kind != "succeeded" and slot.overran and not shared:
                slot.process.end()  # threads and programs that the run started must not overlap its retry
            return outcome
        except Died as died:
            outcome = self._after_death(job, envelope, adapter, slot, str(died), shared)
            if outcome.runs_again and self._alone is not self._usual:
                return msgspec.structs.replace(outcome, envelope=outcome.envelope.replace(alone=True))
            return outcome
        finally:
            slot.finish()
            supervisor.release(slot)

    def _after_death(
        self, job: Declaration, envelope: Envelope, adapter: Adapter, slot: Slot, how: str, shared: bool
    ) -> Outcome:
        if slot.stuck and (slot.overran or slot.process.runs_at_end == 1):
            return rules.after_kill(job, envelope, adapter)
        if self._aborted:
            return Outcome.given_back(envelope, f"{job.name}[{envelope.id}] was cut off, and goes back.")
        if not shared:
            return rules.after_crash(envelope, how)
        log.warning(
            "The process of %s[%s] %s. The job runs again alone, which uses no attempt.", job.name, envelope.id, how
        )
        return Outcome("interrupted", envelope.replace(run_at=None))

    def stop(self) -> None:
        """Start no more jobs, and tell the running ones."""
        self._stopping.set()
        os.write(self._stop_notice, b".")

    def abort(self) -> None:
        """Kill the running jobs. They go back to their queues."""
        self._aborted = True
        self._usual.kill()
        self._alone.kill()

    def close(self) -> None:
        self._stopping.set()
        for supervisor in {self._usual, self._alone}:
            supervisor.close()


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + 256:
        with suppress(ValueError, OSError):  # then a process that cannot be started says so
            resource.setrlimit(resource.RLIMIT_NOFILE, (count + 256 if hard < 0 else min(count + 256, hard), hard))
