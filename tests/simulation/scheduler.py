"""Time, threads and processes that behave the same in every run.

Each thread is a greenlet, which runs until it sleeps or waits for a lock. The clock then jumps to whichever thread is
due next. A process is a pid and its own copy of unijob's runtime. Killing it abandons its threads where they stand, so
that no `finally` block runs, as after `kill -9`.
"""

import heapq
import itertools
import os
import random
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from unittest.mock import patch

from greenlet import getcurrent, greenlet

EPOCH = 1_900_000_000
_TICK = 1e-6  # the least that a sleep takes, so that a loop which waits for a moment does reach it


class Process:
    _pids = itertools.count(100_000)

    def __init__(self, name, state):
        self.name, self.state = name, state
        self.pid = next(self._pids)
        self.born = scheduler.now
        self.alive = True


class Scheduler:
    def __init__(self):
        self.now = 0.0
        """The seconds since the story began."""
        self.chance = random.Random(0)
        self.thread = self.main_thread = None
        self.process = None
        self.runtime = {}
        """unijob's, which always holds the state of the process that is running."""
        self.on_error = None
        self.threads = {}
        self._due = []
        self._order = itertools.count()

    def run(self, director):
        """Run the threads until `director`, which is one of them, has ended."""
        self._hub = getcurrent()
        director.start()
        while not director.ended:
            due, ticket, thread = heapq.heappop(self._due)
            if thread.ticket == ticket and thread.process.alive:
                self.now = max(self.now, due)
                self._enter(thread.process)
                self.thread = thread
                thread.greenlet.switch()
        self.thread = self.main_thread

    def _enter(self, process):
        if process is self.process:
            return
        if self.process:
            self.process.state = dict(self.runtime)
        self.runtime.clear()
        self.runtime.update(process.state)
        self.process = process

    @contextmanager
    def inside(self, process):
        """Act as another process, without waiting for anything."""
        outside = self.process
        self._enter(process)
        yield
        self._enter(outside)

    def wake(self, thread, after=0.0):
        """Replace whatever time the thread was waiting for."""
        thread.ticket = next(self._order)
        heapq.heappush(self._due, (self.now + after, thread.ticket, thread))

    def suspend(self, seconds=None):
        """Let the other threads run, for so long or until this one is woken."""
        thread = self.thread
        thread.ticket = None
        if seconds is not None:
            self.wake(thread, max(seconds, _TICK))
        self._hub.switch()

    def sleep(self, seconds):
        thread = self.thread
        thread.sleeping = True
        if not thread.error_to_raise:
            self.suspend(seconds)
        thread.sleeping = False
        error, thread.error_to_raise = thread.error_to_raise, None
        if error:
            raise error

    def raise_in_thread(self, ident, error):
        thread = self.threads[ident]
        thread.error_to_raise = error
        if thread.sleeping:
            self.wake(thread)

    def kill(self, process):
        process.alive = False
        if process is self.process:
            self.suspend()


class Thread:
    _idents = itertools.count(1)

    def __init__(self, group=None, target=None, name="thread", args=(), kwargs=None, *, daemon=None, process=None):
        self.name, self.daemon = name, daemon
        self.process = process or scheduler.process
        self.ident = next(self._idents)
        self.ticket = self.error_to_raise = self.greenlet = None
        self.sleeping = self.ended = False
        self.busy_since = None
        """When it began the delivery or the call that it is in. None for a thread that only looks after things."""
        self._target, self._args, self._kwargs = target, args, kwargs or {}
        self._running = Lock()

    def start(self):
        self._running.acquire()
        self.greenlet = greenlet(self._live, parent=scheduler._hub)
        scheduler.threads[self.ident] = self  # which also keeps a killed thread from being collected, and unwound
        scheduler.wake(self)

    def run(self):
        self._target(*self._args, **self._kwargs)

    def _live(self):
        try:
            self.run()
        except BaseException as error:
            scheduler.on_error(error)
        self.ended = True
        self._running.release()

    def join(self, timeout=None):
        if self._running.acquire(timeout=-1 if timeout is None else timeout):
            self._running.release()

    def is_alive(self):
        return self._running.locked() and self.process.alive


class Lock:
    """The standard library builds its events, conditions, semaphores and queues from this."""

    def __init__(self):
        self._locked = False
        self._waiting = []

    def acquire(self, blocking=True, timeout=-1):
        give_up = None if timeout < 0 else scheduler.now + timeout
        while self._locked:
            if not blocking or (give_up is not None and scheduler.now >= give_up):
                return False
            self._waiting.append(scheduler.thread)
            scheduler.suspend(None if give_up is None else give_up - scheduler.now)
            self._waiting.remove(scheduler.thread)
        self._locked = True
        return True

    def release(self):
        self._locked = False
        for thread in self._waiting:
            scheduler.wake(thread)

    def locked(self):
        return self._locked

    def _at_fork_reinit(self):
        self._locked = False

    __enter__ = acquire

    def __exit__(self, *error):
        self.release()


scheduler = Scheduler()
scheduler.thread = scheduler.main_thread = Thread(name="MainThread")


@contextmanager
def simulated():
    """Put the scheduler in the place of the standard library's time, threads, pids and randomness."""
    replacements = {
        time: {
            "time": lambda: EPOCH + scheduler.now,
            "time_ns": lambda: EPOCH * 10**9 + int(scheduler.now * 1e9),
            "monotonic": lambda: 1000 + scheduler.now,
            "sleep": scheduler.sleep,
        },
        threading: {
            "Thread": Thread,
            "Lock": Lock,
            "RLock": threading._PyRLock,
            "_allocate_lock": Lock,
            "_time": lambda: scheduler.now,
            "get_ident": lambda: scheduler.thread.ident,
            "current_thread": lambda: scheduler.thread,
            "main_thread": lambda: scheduler.main_thread,
        },
        os: {
            "getpid": lambda: scheduler.process.pid if scheduler.process else 1,
            "urandom": scheduler.chance.randbytes,
        },
        random: {"_urandom": scheduler.chance.randbytes},
    }
    with ExitStack() as patches:
        for module, names in replacements.items():
            patches.enter_context(patch.multiple(module, **names))
        from _threading_local import local  # in pure Python, by `current_thread`

        patches.enter_context(patch.object(threading, "local", local))
        yield


def adapt_unijob():
    """Replace the three functions of unijob that reach past the standard library's modules."""
    from unijob import _clock
    from unijob._execute import deadline
    from unijob._runtime import runtime

    scheduler.runtime = runtime
    replacements = {
        id(_clock.now): lambda: datetime.fromtimestamp(EPOCH + scheduler.now, UTC),
        id(deadline.is_green): lambda: False,
        id(deadline.raise_in_thread): scheduler.raise_in_thread,
    }
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "unijob":
            vars(module).update(
                {key: replacements[id(it)] for key, it in vars(module).items() if id(it) in replacements}
            )
