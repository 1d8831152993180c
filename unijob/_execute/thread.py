"""`thread://`: a pool in this process, for development. Its jobs end with the process."""

import heapq
import itertools
import logging
import threading
from collections.abc import Sequence
from contextvars import Context
from datetime import datetime

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._adapter.capabilities import Capabilities, TimeoutLevel
from unijob._adapter.url import BackendURL
from unijob._compat import at_exit_before_executors
from unijob._execute import job_process
from unijob._execute.answer import JobFailed, log_failure
from unijob._execute.deliver import deliver
from unijob._fork import PerProcess
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import ConfigurationError

log = logging.getLogger("unijob")

_LOOK_EVERY = 0.2  # a test may move the clock past a delayed job
_CAPABILITIES = Capabilities(timeout=TimeoutLevel.PYTHON, supplied=frozenset({"priority", "delay", "timeout", "retry"}))


class ThreadAdapter(Adapter):
    name = "thread://"
    in_process = True

    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        threads = url.query.get("threads", "4")
        if url.host or url.query.keys() - {"threads"} or not threads.isdecimal() or not int(threads):
            raise ConfigurationError("thread:// takes only a number of threads, as in thread://?threads=4")
        self._pool = PerProcess(lambda: _Pool(self, int(threads)))  # a forked child has none of the threads
        self.parked: list[Parked] = []

    def capabilities(self, queue: str) -> Capabilities:
        return _CAPABILITIES

    def send(self, envelopes: Sequence[Envelope]) -> None:
        self._pool.get().add(envelopes, front=False)

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        self._pool.get().add(envelopes, front=front)

    def park(self, parked: Parked) -> None:
        self.parked.append(parked)


class _Pool:
    """Its threads come with the jobs, and leave when none is left."""

    def __init__(self, adapter: ThreadAdapter, size: int) -> None:
        self._adapter = adapter
        self._size = size
        self._threads = 0
        self._changed = threading.Condition()
        self._order = itertools.count()
        self._ready: list[tuple[int, int, Envelope]] = []
        self._delayed: list[tuple[datetime, int, Envelope]] = []
        self._exiting = False
        job_process.leave_at_exit()
        at_exit_before_executors(self._finish)

    def _finish(self) -> None:
        if self._adapter._pool.peek() is self:
            with self._changed:
                self._exiting = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._threads)

    def add(self, envelopes: Sequence[Envelope], *, front: bool) -> None:
        with self._changed:
            for envelope in envelopes:
                if front:
                    heapq.heappush(self._ready, (envelope.priority, -next(self._order), envelope))
                else:
                    heapq.heappush(self._delayed, (envelope.run_at or _clock.now(), next(self._order), envelope))
                if self._threads < self._size:
                    threading.Thread(target=Context().run, args=[self._work], name="unijob", daemon=False).start()
                    self._threads += 1
            self._changed.notify_all()

    def _work(self) -> None:
        while envelope := self._next():
            try:
                deliver(self._adapter, envelope.dumps(), envelope.queue)
            except JobFailed as failed:
                log_failure(failed)
            except Exception:  # if this thread ended, the process would wait for it at its exit
                log.exception("%s[%s] is lost, since its delivery failed.", envelope.job, envelope.id)

    def _next(self) -> Envelope | None:
        with self._changed:
            while True:
                now = _clock.now()
                while self._delayed and self._delayed[0][0] <= now:
                    envelope = heapq.heappop(self._delayed)[2]
                    heapq.heappush(self._ready, (envelope.priority, next(self._order), envelope))
                if self._ready:
                    return heapq.heappop(self._ready)[2]
                if not self._delayed or self._exiting:
                    break
                self._changed.wait(min((self._delayed[0][0] - now).total_seconds(), _LOOK_EVERY))
            self._threads -= 1
            self._changed.notify_all()
            if self._delayed and not self._threads:
                log.warning("The process ends with %d delayed jobs, which thread:// cannot keep.", len(self._delayed))
            return None
