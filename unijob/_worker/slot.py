"""The place for one job in a job process, as the worker sees it."""

import contextlib
import math
import time
from collections.abc import Callable

from unijob._config.registry import Declaration
from unijob._execute.deadline import CLEAN_UP_TIME
from unijob._execute.interrupt import SIGNAL, Interrupt
from unijob._worker.messages import TIMED, TIMED_OUT, UNTIMED, is_outcome
from unijob._worker.process import JobProcess

_EXITING_POLL = 0.005
_JUST_ANSWERED = 0.005


class Died(Exception):
    """The process ended without an answer. The text says how."""


class Slot:
    def __init__(self, process: JobProcess, number: int) -> None:
        self.process = process
        self._number = number
        self._channel = process.channels[number]
        self._answered_at = -math.inf
        # When the run has had its time to clean up, after its timeout and after its cancel.
        self._timeout_kill = math.inf
        self._cancel_kill = math.inf
        self._timed_out = False
        self.runs_async_job = False
        self.stuck = False
        """Whether the run goes on past the time that it had to clean up."""
        self.reported_as_stuck = False

    @property
    def job_title(self) -> str:
        """The name and the id of the job that it ran last."""
        envelope = self._interrupt.envelope
        return f"{envelope.job}[{envelope.id}]"

    @property
    def overran(self) -> bool:
        """Whether the last run reached its timeout, or was cancelled."""
        return self._timed_out or self._cancel_kill < math.inf

    @property
    def seems_alive(self) -> bool:
        """Whether its process lives. An answer a moment ago is proof enough, and saves a system call for each job."""
        return time.monotonic() - self._answered_at < _JUST_ANSWERED or self.process.alive

    def run(self, job: Declaration, interrupt: Interrupt, while_stuck: "Callable[[Slot], None]") -> bytes:
        """Hand over the interrupt's envelope, and wait for the encoded outcome. Raises `Died`."""
        self._timeout_kill = self._cancel_kill = math.inf
        self._timed_out = self.stuck = False
        self._interrupt = interrupt
        self.runs_async_job = job.is_async
        self.process.unfinished[self._number] = time.time()
        try:  # noqa: SIM105 (`suppress` is slower, and this runs for every job)
            self._channel.send(interrupt.envelope.dumps().encode())
        except OSError:  # a dead process is found out when its answer is awaited
            pass
        try:
            message = self._receive(while_stuck)
            while not is_outcome(message):
                self._note(message)
                message = self._receive(while_stuck)
        finally:
            if self._cancel_kill < math.inf:
                self.process.start.cancel_file(interrupt.envelope.id).unlink(missing_ok=True)
        self.stuck = False
        return message

    def finish(self) -> None:
        """From now on, the programs that the last run has started may outlive the process."""
        del self.process.unfinished[self._number]

    def _note(self, message: bytes) -> None:
        if message == TIMED_OUT:
            self._timed_out = True
        elif message == UNTIMED:
            self._timeout_kill = math.inf
        elif message.startswith(TIMED):
            self._timeout_kill = time.monotonic() + float(message.removeprefix(TIMED))

    def _receive(self, while_stuck: "Callable[[Slot], None]") -> bytes:
        # The socket alone doesn't tell of a death: a job's child may hold it open, and a job may close it.
        connected = True
        while True:
            if not connected:
                time.sleep(_EXITING_POLL)
            else:
                try:
                    message = self._channel.receive()
                except BlockingIOError:  # the socket's timeout, after which it is time to look at the process
                    pass
                except (EOFError, OSError):
                    connected = False
                else:
                    self._answered_at = time.monotonic()
                    return message
            if not self.process.alive:
                return self._last_words()
            if self._interrupt.requested:
                self._pass_on_the_cancel()
            self.stuck = time.monotonic() >= min(self._timeout_kill, self._cancel_kill)
            if self.stuck:
                while_stuck(self)

    def _pass_on_the_cancel(self) -> None:
        with contextlib.suppress(OSError):
            if self._cancel_kill == math.inf:
                self._cancel_kill = time.monotonic() + CLEAN_UP_TIME
                self.process.start.cancel_file(self._interrupt.envelope.id).touch(0o600, exist_ok=False)
            self.process.signal(SIGNAL)

    def _last_words(self) -> bytes:
        """The outcome that a process has left in a file, because its job had closed the socket."""
        self._answered_at = -math.inf
        file = self.process.start.last_answer(self._number)
        if not file.exists():
            self.process.end()
            raise Died(self.process.how_it_ended)
        answer = file.read_bytes()
        file.unlink()
        return answer
