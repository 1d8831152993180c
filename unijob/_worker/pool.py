"""The job processes of one worker.

The backend's worker holds each message in a thread and runs no job code, so it stays able to acknowledge, to renew
leases and to answer heartbeats, whatever a job does. That is also what lets a timeout kill a job on every backend.
"""

import math
import os
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

from unijob._adapter.base import Adapter
from unijob._config.registry import Declaration
from unijob._execute import rules
from unijob._execute.interrupt import Interrupt
from unijob._job.outcome import Outcome
from unijob._serialization.envelope import Envelope
from unijob._worker.messages import Start, decode_outcome
from unijob._worker.process import Died, JobProcess
from unijob.errors import ConfigurationError

_EXIT_TIME = 5.0
_STARTS = 5


class Pool:
    def __init__(self, start: Start, size: int, stopping: threading.Event) -> None:
        self._start = start
        self._stopping = stopping
        self._aborted = False
        self.broken: ConfigurationError | None = None
        self._stop_pipe, self._stop_notice = os.pipe()  # readable once the worker is stopping
        self._processes = [JobProcess(start, self._stop_pipe) for _ in range(size)]
        self._idle: SimpleQueue[int] = SimpleQueue()
        for slot in range(size):
            self._idle.put(slot)

    def wait_until_ready(self) -> None:
        try:
            for process in self._processes:
                process.wait_until_ready()
        except Died as died:
            raise ConfigurationError(f"A job process {died} while loading the application; see above.") from None

    def run(self, job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
        slot = self._idle.get()
        try:
            if not (process := self._ready(slot)):
                return Outcome.given_back(
                    envelope, str(self.broken or "The worker is stopping, so this job goes back.")
                )
            limit = envelope.timeout.total_seconds() if envelope.timeout else math.inf
            try:
                with Interrupt(envelope) as interrupt:
                    outcome = decode_outcome(process.ask(envelope.dumps().encode(), limit, interrupt), envelope)
            except TimeoutError:
                outcome = rules.after_kill(job, envelope, adapter)
            except Died as died:
                if self._aborted:
                    return Outcome.given_back(envelope, f"{job.name}[{envelope.id}] was cut off, and goes back.")
                return rules.after_crash(envelope, str(died))
            if outcome.kind != "succeeded" and process.overran:
                self._replace(slot)  # threads and programs that the run started must not overlap its retry
            return outcome
        finally:
            self._idle.put(slot)

    def stop(self) -> None:
        """Start no more jobs, and tell the running ones."""
        self._stopping.set()
        os.write(self._stop_notice, b".")

    def abort(self) -> None:
        """Kill the running jobs. They go back to their queues."""
        self._aborted = True
        for process in self._processes:
            if process.alive:
                process.kill()

    def close(self) -> None:
        for process in self._processes:
            process.dismiss()
        deadline = time.monotonic() + _EXIT_TIME
        for process in self._processes:
            process.close(max(deadline - time.monotonic(), 0))

    def _replace(self, slot: int) -> None:
        self._processes[slot].close()
        if not self._stopping.is_set():
            try:
                self._processes[slot] = JobProcess(self._start, self._stop_pipe)
            except OSError as error:  # a deploy may have deleted the folder, or the interpreter
                self.broken = ConfigurationError(f"A job process cannot be started ({error}); start the worker again.")
                self._stopping.set()

    def _ready(self, slot: int) -> JobProcess | None:
        if (process := self._processes[slot]).ready and process.alive and not self._stopping.is_set():
            return process
        for _ in range(_STARTS):
            if not self._processes[slot].alive:
                self._replace(slot)
            if self._stopping.is_set():
                return None
            with suppress(Died):
                self._processes[slot].wait_until_ready()
                return self._processes[slot]
        self.broken = ConfigurationError("New job processes keep dying while they load the application; see above.")
        return None
