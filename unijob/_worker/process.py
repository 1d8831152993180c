"""The worker's handle on one job process."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil

from unijob._hooks.flushing import FLUSH_TIME
from unijob._worker.channel import Channel
from unijob._worker.control import FLUSH, LOADED, PING, Control
from unijob._worker.messages import Start

_MARK = "UNIJOB_JOB_PROCESS"  # every program that a job starts inherits it, also one that leaves the process tree
_TICK = 0.01  # the precision of the time at which a process was created
_LOOK_EVERY = 0.25
_PING_TIME = 0.5
# The kernel's own timeout, as a `timeval`. Python's would take a second system call for each answer.
_READ_TIMEOUT = struct.pack("ll", 0, int(_LOOK_EVERY * 1_000_000))


class JobProcess:
    """A fresh interpreter, never a fork: the worker has threads and connections that a copy would break.

    It has a slot, with a channel, for each job that it can run at once.
    """

    def __init__(self, start: Start, stop_pipe: int) -> None:
        self.start = replace(start, files=str(Path(tempfile.gettempdir(), f"unijob-{os.urandom(12).hex()}")))
        self._mark = os.urandom(12).hex()
        with contextlib.ExitStack() as theirs:
            self._sockets: list[socket.socket] = []
            descriptors = []
            for _ in range(1 + start.threads):  # the first is for `control`
                our_end, their_end = _socket_pair()
                self._sockets.append(our_end)
                descriptors.append(theirs.enter_context(their_end).fileno())
            watched, self._lifeline = os.pipe()
            theirs.callback(os.close, watched)
            spawned = time.time()
            self._process = self._spawn([watched, stop_pipe, *descriptors])
        self._watched = psutil.Process(self._process.pid)
        # psutil's times of creation can all be off by a second, so they are measured against this process's.
        self._clock_offset = self._watched.create_time() - spawned
        control_channel, *self.channels = [Channel(each.fileno()) for each in self._sockets]
        self.control = Control(control_channel)
        self.ready = False
        """Whether it has loaded the application."""
        self.unfinished: dict[int, float] = {}
        """By slot, when each run began that is going on or has overrun."""
        self.runs_at_end: int | None = None
        """How many runs were unfinished when `end` was called. It is None until then."""
        self.has_stuck_job = False
        self._ending = threading.RLock()
        with contextlib.suppress(OSError):  # a dead process is found out when its answer is awaited
            control_channel.send(msgspec.json.encode(self.start))

    def _spawn(self, descriptors: list[int]) -> "subprocess.Popen[bytes]":
        # Blocked until the new process has its handlers, so that a stop signal for all processes spares it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "unijob._worker.child", *map(str, descriptors)],
                cwd=self.start.app.directory,
                env=os.environ | {_MARK: self._mark},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,  # a kill then reaches what the job started, and Ctrl-C reaches only the worker
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def has_ended(self) -> bool:
        """Whether it is known to be gone. Unlike `alive`, this makes no system call."""
        return self._process.returncode is not None

    @property
    def memory(self) -> int:
        """Its resident size in bytes."""
        try:
            return int(self._watched.memory_info().rss)
        except psutil.Error:
            return 0

    @property
    def how_it_ended(self) -> str:
        code = self._process.returncode
        if self.has_stuck_job and code == -signal.SIGKILL:
            return "was killed, since a job in it did not stop"
        if code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with {code}"

    def wait_until_loaded(self) -> bool:
        """Returns False if it has died instead."""
        while not self.control.wait_for(LOADED, _LOOK_EVERY):
            if not self.alive:
                return False
            time.sleep(_TICK)  # it may have closed its socket a moment before its end
        self.ready = True
        return True

    def flush(self) -> None:
        """Let it send the spans that it has buffered, before it is killed. One that is frozen is not waited for."""
        if self.ready and self.control.ask(PING, _PING_TIME):
            self.control.ask(FLUSH, FLUSH_TIME)

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def dismiss(self) -> None:
        """Ask an idle process to exit, which lets its `atexit` functions run."""
        with self._ending:
            if self.runs_at_end is not None:
                return
            if not self.ready:
                self.kill()
                return
            with contextlib.suppress(OSError):
                for channel in self.channels:
                    channel.send(b"")

    def end(self, patience: float = 0) -> None:
        """Make sure that the process and all that it started are gone."""
        with self._ending:
            if self.runs_at_end is not None:
                return
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
            began = list(self.unfinished.values())
            if began:
                self._kill_strays(min(began))
            self.kill()
            self._process.wait()
            self.runs_at_end = len(began)

    def close(self, patience: float = 0) -> None:
        """End it, once no thread uses its channels."""
        with self._ending:
            self.end(patience)
            self.control.disconnect()
            if self._sockets:
                os.close(self._lifeline)
            while self._sockets:
                self._sockets.pop().close()

    def _kill_strays(self, since: float) -> None:
        """Kill the programs that an unfinished run started in process groups of their own."""
        descendants: list[psutil.Process] = []
        if self.alive:
            with contextlib.suppress(psutil.Error):
                descendants = self._watched.children(recursive=True)
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                began_in_the_run = process.create_time() >= since + self._clock_offset - 2 * _TICK
                if began_in_the_run and (process in descendants or process.environ().get(_MARK) == self._mark):
                    process.kill()


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """The worker's end, whose reads time out, and the job process's."""
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)  # the application may have set a default timeout
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _READ_TIMEOUT)
    return ours, theirs
