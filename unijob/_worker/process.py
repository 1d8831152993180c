"""The worker's handle on one job process."""

import contextlib
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time

import msgspec

from unijob._worker import channel
from unijob._worker.messages import Start

_LOOK_FOR_DEATH_MS = 250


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
        # Blocked until the new process has its handlers, so that a stop signal for all processes spares it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "unijob._worker.child", *map(str, descriptors)],
                cwd=start.app.directory,
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,  # a kill then reaches what the job started, and Ctrl-C reaches only the worker
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
            os.close(watched)
        self._socket = ours
        self._answers = select.poll()
        self._answers.register(ours, select.POLLIN)
        self.ready = False
        self._send(msgspec.json.encode(start))

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        if not self.ready:
            self._receive(math.inf)
            self.ready = True

    def ask(self, payload: bytes, seconds: float) -> bytes:
        """Hand over a job and wait for its outcome. Raises TimeoutError or Died."""
        self._send(payload)
        return self._receive(time.monotonic() + seconds)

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
        self.kill()
        self._process.wait()
        self._socket.close()
        os.close(self._lifeline)

    def _send(self, data: bytes) -> None:
        try:  # noqa: SIM105 (it runs for every job)
            channel.send(self._socket.fileno(), data)
        except OSError:  # a dead process is found out when its answer is awaited
            pass

    def _receive(self, deadline: float) -> bytes:
        # The pipe alone doesn't tell of a death: a process that the job forked may hold it open.
        while not self._answers.poll(_LOOK_FOR_DEATH_MS):
            if not self.alive:
                raise self._died()
            if time.monotonic() >= deadline:
                raise TimeoutError
        try:
            return channel.receive(self._socket.fileno())
        except (EOFError, OSError):
            raise self._died() from None

    def _died(self) -> Died:
        self.close(patience=1)
        code = self._process.returncode
        return Died(f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}")
