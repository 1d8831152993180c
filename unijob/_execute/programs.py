"""Ending the programs that a cancelled or timed-out job has started, on a host's own worker.

`unijob worker` kills a job's whole process group. On a stock worker that group belongs to the host, and so do the
other children of the process. So the calls that start a program are wrapped, and inside a job they put its id into
the program's environment. That is inherited, and still tells whose a program is after its parent has gone.

psutil is imported late, since it is slow to import, and RQ starts a process for every job.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from unijob._execute.deadline import CLEAN_UP_TIME, Deadline, deadlines, is_green
from unijob._execute.interrupt import Interrupt, runs

if TYPE_CHECKING:
    import psutil

_MARK = "UNIJOB_JOB_ID"
_LOOK_EVERY = 0.1
_MOST_ROUNDS = 5
_ENV_POSITION = 10  # of `env` among the positional arguments of Popen
_POOLS = ("concurrent.futures.process", "multiprocessing.pool")

_current: ContextVar[Programs | None] = ContextVar("unijob.programs", default=None)
_on_the_main_thread: list[Programs] = []


class Programs:
    """A context manager around one run. It costs next to nothing unless the job starts a program."""

    def __init__(self, job_id: str) -> None:
        self.job_id = job_id
        self._pid = os.getpid()
        self._children: list[psutil.Process] = []
        self._older_threads: list[threading.Thread] = []
        self._interrupts: list[Interrupt] = []
        self._deadlines: tuple[Deadline, ...] = ()
        self._timed_out = False
        self._watching = False
        self._ended = False

    def __enter__(self) -> None:
        _wrap_the_ways_to_start_a_program()
        self._token = _current.set(self)
        # A process that runs tasks on its main thread runs one at a time, so its new threads are this job's.
        if threading.current_thread() is threading.main_thread() and not is_green():
            self._older_threads = threading.enumerate()
            _on_the_main_thread.append(self)

    def __exit__(self, *error: object) -> None:
        self._ended = True
        _current.reset(self._token)
        if self._older_threads:
            _on_the_main_thread.remove(self)
        if self._watching and (self._is_cancelled() or self._timed_out):
            kill_programs_of(self.job_id, self._children)

    @staticmethod
    def before_a_start() -> Programs | None:
        """Return those of the run that this code belongs to, and watch that run. A host's task gets None."""
        programs = _current.get()
        for candidate in _on_the_main_thread:
            if programs is None and candidate._has_started_this_thread():
                programs = candidate
        if programs is None or programs._ended:
            return None
        if programs._pid == os.getpid():  # a fork of the job's only marks its programs
            programs._watch()
        return programs

    def add_child(self, pid: int) -> None:
        """A child is known by its process id too, since it may have no environment of its own, or erase it."""
        import psutil

        with suppress(psutil.Error):
            self._children.append(psutil.Process(pid))

    def _has_started_this_thread(self) -> bool:
        return self._pid == os.getpid() and threading.current_thread() not in self._older_threads

    def _watch(self) -> None:
        # A thread that the job has started lacks its context, and so its deadline.
        self._deadlines = self._deadlines or deadlines.get()[:1]
        if not self._watching:
            self._watching = True
            self._interrupts = [each for each in runs() if each.envelope.id == self.job_id]
            threading.Thread(target=self._kill_when_stuck, name="unijob: programs", daemon=True).start()

    def note_timeout(self) -> None:
        self._timed_out = True

    def _is_cancelled(self) -> bool:
        return any(each.requested for each in self._interrupts)

    def _is_late(self) -> bool:
        """Inside `os.system`, not even a main thread hears its deadline ring."""
        return any(time.monotonic() >= deadline.at for deadline in self._deadlines)

    def _kill_when_stuck(self) -> None:
        """A thread that waits for a program learns of its cancel or timeout only when that program ends."""
        while not (self._ended or self._timed_out or self._is_cancelled() or self._is_late()):
            time.sleep(_LOOK_EVERY)
        if not self._ended:
            time.sleep(CLEAN_UP_TIME)
        if not self._ended:
            kill_programs_of(self.job_id, self._children)


def kill_programs_of(job_id: str, children: Sequence[psutil.Process] = ()) -> None:
    """Kill a job's programs, and all that those have started."""
    import psutil

    killed: set[psutil.Process] = set()
    for _ in range(_MOST_ROUNDS):  # one may start another just before it is killed
        found = {*children, *_marked(job_id)}
        for process in list(found):
            with suppress(psutil.Error):
                found.update(process.children(recursive=True))
        if found <= killed:
            return
        for process in found - killed:
            with suppress(psutil.Error):
                process.kill()
        killed |= found


def _marked(job_id: str) -> list[psutil.Process]:
    """A daemon has left the session. It is spared, since it may serve the host's tasks too, as ssh's does."""
    import psutil

    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if pid == os.getpid() or (os.name == "posix" and os.getsid(pid) != os.getsid(0)):
                continue
            process = psutil.Process(pid)
            if process.environ().get(_MARK) == job_id:
                found.append(process)
    return found


@cache
def _wrap_the_ways_to_start_a_program() -> None:
    """Outside a job, each of them does just what it did before. asyncio and gevent go through Popen."""
    stock_popen: Any = subprocess.Popen.__init__
    stock_system = os.system
    stock_start = BaseProcess.start

    @wraps(stock_popen)
    def popen(self: Any, *args: Any, **options: Any) -> None:
        programs = Programs.before_a_start()
        if programs and len(args) <= _ENV_POSITION:
            given = options.get("env")
            options["env"] = {**(os.environ if given is None else given), _MARK: programs.job_id}
        stock_popen(self, *args, **options)
        if programs:
            programs.add_child(self.pid)

    @wraps(stock_system)
    def system(command: Any) -> int:
        programs = Programs.before_a_start()
        if programs and os.name == "posix":
            command = f"{_MARK}={shlex.quote(programs.job_id)} exec /bin/sh -c {shlex.quote(os.fsdecode(command))}"
        return stock_system(command)

    @wraps(stock_start)
    def start(self: Any) -> None:
        # A pool starts its processes at its first use, and may be shared with the host's tasks.
        if getattr(getattr(self, "_target", None), "__module__", None) in _POOLS:
            token = _current.set(None)
            try:
                stock_start(self)
            finally:
                _current.reset(token)
            return
        programs = Programs.before_a_start()
        stock_start(self)
        if programs:
            programs.add_child(self.pid)

    subprocess.Popen.__init__ = popen  # type: ignore[method-assign]
    os.system = system
    BaseProcess.start = start  # type: ignore[method-assign]
