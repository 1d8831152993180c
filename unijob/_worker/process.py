"""The worker's handle on one job process."""

import contextlib
import math
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil

from unijob._execute.deadline import CLEAN_UP_TIME
from unijob._execute.interrupt import SIGNAL, Interrupt
from unijob._worker.channel import Channel
from unijob._worker.messages import CANCEL, TIMED, UNTIMED, Start

_LOOK_FOR_DEATH_MS = 250
_MARK = "UNIJOB_JOB_PROCESS"  # every program that a job starts inherits it, also one that leaves the process tree
_TICK = 0.01  # the precision of the time at which a process was created
_LATE = 0.05


class Died(Exception):
    """The process ended without an answer. The text says how."""


class JobProcess:
    """A fresh interpreter, never a fork: the worker has threads and connections that a copy would break."""

    def __init__(self, start: Start, stop_pipe: int) -> None:
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(True)  # the application may have set a default timeout
        watched, self._lifeline = os.pipe()
        descriptors = [theirs.fileno(), watched, stop_pipe]
        self._mark = os.urandom(12).hex()
        self._last_answer = Path(tempfile.gettempdir(), f"unijob-{os.urandom(12).hex()}")
        # Blocked until the new process has its handlers, so that a stop signal for all processes spares it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        spawned = time.time()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "unijob._worker.child", *map(str, descriptors)],
                cwd=start.app.directory,
                env=os.environ | {_MARK: self._mark},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,  # a kill then reaches what the job started, and Ctrl-C reaches only the worker
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
            os.close(watched)
        # psutil's times of creation can all be off by a second, so they are measured against this process's.
        self._clock_offset = psutil.Process(self._process.pid).create_time() - spawned
        self._socket = ours
        self._channel = Channel(ours.fileno())
        self._answers = select.poll()
        self._answers.register(ours, select.POLLIN)
        self.ready = False
        self.overran = False
        """Whether the last run reached its timeout, or was cancelled."""
        self._interrupt: Interrupt | None = None
        self._cancel_file = Path(f"{self._last_answer}{CANCEL}")
        self._asked_at: float | None = None
        self._send(msgspec.json.encode(replace(start, last_answer=str(self._last_answer))))

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        if not self.ready:
            self._receive(math.inf)
            self.ready = True

    def ask(self, payload: bytes, timeout: float, interrupt: Interrupt) -> bytes:
        """Hand over a job and wait for its outcome. Raises TimeoutError, also after a cancel, or Died."""
        self._interrupt, self._cancelled_at = interrupt, math.inf
        self._asked_at, self.overran, began = time.time(), False, math.inf
        self._send(payload)
        try:
            while (answer := self._receive(began + timeout + CLEAN_UP_TIME)) in (TIMED, UNTIMED):
                # This thread may hear late of the beginning, and so the run seem a little shorter.
                self.overran |= time.monotonic() - began >= timeout - _LATE
                began = time.monotonic() if answer == TIMED else math.inf
        except TimeoutError:
            self.overran = True
            raise
        finally:
            self._interrupt = None
            if self._cancelled_at < math.inf:
                self.overran = True
                self._cancel_file.unlink(missing_ok=True)
        if not self.overran:
            self._asked_at = None
        return answer

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def dismiss(self) -> None:
        """Ask an idle process to exit, which lets its `atexit` functions run."""
        if self.ready:
            self._send(b"")
        else:  # it has not taken its turn yet
            self.kill()

    def close(self, patience: float = 0) -> None:
        """Make sure that the process and all that it started are gone."""
        if self._socket.fileno() < 0:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        if self._asked_at is not None:
            self._kill_strays(self._asked_at)
        self.kill()
        self._process.wait()
        self._socket.close()
        os.close(self._lifeline)

    def _kill_strays(self, since: float) -> None:
        """Kill the programs that an unfinished run started in process groups of their own."""
        descendants: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(self._process.pid).children(recursive=True) if self.alive else []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                began_in_the_run = process.create_time() >= since + self._clock_offset - 2 * _TICK
                if began_in_the_run and (process in descendants or process.environ().get(_MARK) == self._mark):
                    process.kill()

    def _send(self, data: bytes) -> None:
        try:  # noqa: SIM105 (it runs for every job)
            self._channel.send(data)
        except OSError:  # a dead process is found out when its answer is awaited
            pass

    def _receive(self, deadline: float) -> bytes:
        # The socket alone doesn't tell of a death: a job's child may hold it open, and a job may close it.
        connected = True
        while True:
            if not connected:
                time.sleep(0.005)
            elif self._channel.has_unread or self._answers.poll(_LOOK_FOR_DEATH_MS):
                try:
                    return self._channel.receive()
                except (EOFError, OSError):
                    connected = False
            if not self.alive:
                return self._last_words()
            if self._interrupt and self._interrupt.requested:
                self._pass_on_the_cancel(self._interrupt.envelope.id)
                deadline = min(deadline, self._cancelled_at + CLEAN_UP_TIME)
            if time.monotonic() >= deadline:
                raise TimeoutError

    def _pass_on_the_cancel(self, id: str) -> None:
        """The file names the job, so that a late or a stray signal cancels no other."""
        with contextlib.suppress(OSError):
            if self._cancelled_at == math.inf:
                self._cancelled_at = time.monotonic()
                with self._cancel_file.open("x") as file:
                    file.write(id)
            self._process.send_signal(SIGNAL)

    def _last_words(self) -> bytes:
        if self._last_answer.exists():
            answer = self._last_answer.read_bytes()
            self._last_answer.unlink()
            return answer
        self.close()
        code = self._process.returncode
        raise Died(f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}")
