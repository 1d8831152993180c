"""The place for one job in a job process, as the worker sees it."""

import contextlib
import math
import select
import time
from collections.abc import Callable

from unijob._execute.deadline import CLEAN_UP_TIME
from unijob._execute.interrupt import SIGNAL, Interrupt
from unijob._worker.messages import TIMED, TIMED_OUT, UNTIMED
from unijob._worker.process import JobProcess

_LOOK_EVERY_MS = 250


class Died(Exception):
    """The process ended without an answer. The text says how."""


class Slot:
    def __init__(self, process: JobProcess, number: int) -> None:
        self.process, self._number, self._channel = process, number, process.channels[number]
        self._answers = select.poll()
        self._answers.register(self._channel.descriptor, select.POLLIN)
        self._ready = False
        self._timeout_kill = self._cancel_kill = math.inf
        self.timed_out = False
        """Whether `JobTimeout` was raised in the last run."""
        self.stuck = False
        """Whether the run goes on past the time that it had to clean up."""

    @property
    def job(self) -> str:
        """The name and the id of the last run's."""
        return f"{self._envelope.job}[{self._envelope.id}]"

    @property
    def overran(self) -> bool:
        """Whether the last run reached its timeout, or was cancelled."""
        return self.timed_out or self._cancel_kill < math.inf

    def wait_until_ready(self) -> None:
        if not self._ready:
            self._receive(lambda: None)
            self._ready = self.process.ready = True

    def ask(self, payload: bytes, interrupt: Interrupt, while_stuck: "Callable[[Slot], None]") -> bytes:
        """Hand over a job and wait for its outcome. Raises Died."""
        self._timeout_kill = self._cancel_kill = math.inf
        self.timed_out = self.stuck = False
        self._envelope = interrupt.envelope
        self.process.unfinished[self._number] = time.time()

        def look() -> None:
            if interrupt.requested:
                self._pass_on_the_cancel(interrupt.envelope.id)
            self.stuck = time.monotonic() >= min(self._timeout_kill, self._cancel_kill)
            if self.stuck:
                while_stuck(self)

        try:
            try:  # noqa: SIM105 (it runs for every job)
                self._channel.send(payload)
            except OSError:  # a dead process is found out when its answer is awaited
                pass
            while not (answer := self._receive(look)).startswith(b"["):
                self.timed_out |= answer == TIMED_OUT
                if answer.startswith(TIMED):
                    self._timeout_kill = time.monotonic() + float(answer.removeprefix(TIMED))
                elif answer == UNTIMED:
                    self._timeout_kill = math.inf
        finally:
            if self._cancel_kill < math.inf:
                self.process.start.cancel_file(interrupt.envelope.id).unlink(missing_ok=True)
        self.stuck = False
        return answer

    def finish(self) -> None:
        """What the last run has started may outlive the process."""
        del self.process.unfinished[self._number]

    def _receive(self, look: Callable[[], None]) -> bytes:
        # The socket alone doesn't tell of a death: a job's child may hold it open, and a job may close it.
        connected = True
        while True:
            if not connected:
                time.sleep(0.005)
            elif self._channel.unread or self._answers.poll(_LOOK_EVERY_MS):
                try:
                    return self._channel.receive()
                except (EOFError, OSError):
                    connected = False
            if not self.process.alive:
                return self._last_words()
            look()

    def _pass_on_the_cancel(self, id: str) -> None:
        with contextlib.suppress(OSError):
            if self._cancel_kill == math.inf:
                self._cancel_kill = time.monotonic() + CLEAN_UP_TIME
                self.process.start.cancel_file(id).touch(0o600, exist_ok=False)
            self.process.signal(SIGNAL)

    def _last_words(self) -> bytes:
        if (file := self.process.start.last_answer(self._number)).exists():
            answer = file.read_bytes()
            file.unlink()
            return answer
        self.process.end()
        raise Died(self.process.how_it_ended)
