"""The job processes of one worker, and what a death or a kill means for a job.

The worker's main process holds each message in a thread and runs no job code, so it stays able to acknowledge, to
renew leases and to send heartbeats, whatever a job does. That is also what lets a timeout kill a job on every backend.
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

STOPPING = "The worker is stopping, so this job goes back."

_ALONE_AT_ONCE = 4  # or as many as there are processes, if those are more
_FILES_A_SLOT = 8  # its socket in each process that is retiring too, and its connections
_OTHER_FILES = 256


class _History(msgspec.Struct):
    """The fields of an envelope that decide where it runs."""

    alone: bool = False
    crashes: int = 0


_read_history = msgspec.json.Decoder(_History).decode


class Pool:
    def __init__(self, start: Start, size: int, retirement: Retirement, stopping: threading.Event) -> None:
        self._stopping = stopping
        self._aborted = False
        self._stop_pipe, self._stop_notice = os.pipe()  # readable once the worker is stopping
        self.usual = Supervisor(start, size, retirement, self._stop_pipe, stopping)
        self._alone = self.usual
        """It has the processes that run one job at a time. Without -t, the usual ones do."""
        if start.threads > 1:
            most = max(size, _ALONE_AT_ONCE)
            self._alone = Supervisor(replace(start, threads=1), most, retirement, self._stop_pipe, stopping, spare=True)
        _allow_open_files(size * start.threads * _FILES_A_SLOT + _OTHER_FILES)

    @property
    def broken(self) -> ConfigurationError | None:
        return self.usual.broken or self._alone.broken

    def supervisor_for(self, payload: str | bytes, crashes: int) -> Supervisor:
        """The one whose slots may run this message."""
        if self._alone is self.usual:
            return self.usual
        try:
            history = _read_history(payload)
        except (ValueError, RecursionError):  # it is about to be parked as unreadable
            return self.usual
        # A job may take down its whole worker, and then it comes back with nothing but a count.
        if history.alone or history.crashes + crashes > 1:
            return self._alone
        return self.usual

    def run(
        self, supervisor: Supervisor, slot: Slot, job: Declaration, envelope: Envelope, adapter: Adapter
    ) -> Outcome:
        """Run a job in a slot that the supervisor has lent."""
        if self._stopping.is_set():
            return Outcome("interrupted", envelope, unsettled=STOPPING, never_began=True)
        shared = supervisor is not self._alone
        if envelope.alone:
            envelope = envelope.replace(alone=False)
        supervisor.before_run(slot)
        try:
            with Interrupt(envelope) as interrupt:
                answer = slot.run(job, interrupt, supervisor.while_stuck)
            outcome = decode_outcome(answer, envelope)
            if outcome.kind != "succeeded" and slot.overran and not shared:
                slot.process.flush()
                slot.process.end()  # threads and programs that the run started must not overlap its retry
            return outcome
        except Died as died:
            outcome = self._after_death(job, envelope, adapter, slot, str(died), shared)
            if outcome.runs_again and not self._aborted and self._alone is not self.usual:
                return msgspec.structs.replace(outcome, envelope=outcome.envelope.replace(alone=True))
            return outcome
        finally:
            slot.finish()
            supervisor.after_run(slot)

    def _after_death(
        self, job: Declaration, envelope: Envelope, adapter: Adapter, slot: Slot, how: str, shared: bool
    ) -> Outcome:
        if slot.stuck and (slot.overran or slot.process.runs_at_end == 1):
            return rules.after_kill(job, envelope, adapter)
        if self._aborted:
            return _after_the_grace(job, envelope)
        if not shared:
            return rules.after_crash(envelope, how)
        log.warning(
            "The process of %s[%s] %s. The job runs again alone, which uses no attempt.", job.name, envelope.id, how
        )
        return Outcome("interrupted", envelope.begun().replace(run_at=None))

    def stop(self) -> None:
        """Start no more jobs, and tell the running ones."""
        self._stopping.set()
        os.write(self._stop_notice, b".")
        for supervisor in {self.usual, self._alone}:
            supervisor.wake_all()

    def abort(self) -> None:
        """Kill the running jobs. They go back to their queues."""
        self._aborted = True
        for supervisor in {self.usual, self._alone}:
            supervisor.kill()

    def close(self) -> None:
        self._stopping.set()
        for supervisor in {self.usual, self._alone}:
            supervisor.close()


def _after_the_grace(job: Declaration, envelope: Envelope) -> Outcome:
    reason = f"{job.name}[{envelope.id}] was cut off, and goes back."
    if not envelope.expires_at:
        return Outcome.given_back(envelope, reason)
    # The message as it stands would pass for a job that has never begun, and expire.
    log.warning("%s", reason)
    return Outcome("interrupted", envelope.begun().replace(run_at=None), front=True)


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= count:
        return
    if hard != resource.RLIM_INFINITY:
        count = min(count, hard)
    with suppress(ValueError, OSError):  # then a process that cannot be started says so
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
