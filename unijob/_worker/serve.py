"""The life of `unijob worker`: start, wait for a signal or an empty queue, stop."""

import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from types import FrameType

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Consuming, busy, require
from unijob._timings import timings
from unijob._worker.health import Health
from unijob._worker.messages import Start
from unijob._worker.pool import Pool
from unijob._worker.supervisor import Retirement, Supervisor
from unijob._worker.worker import Worker
from unijob.errors import BrokerError, StoreError

log = logging.getLogger("unijob")

_AS_GOOD_AS_ENDLESS = 86_400
_TICK = 0.1
# A message on its way from the broker to a thread shows up nowhere, so one look is not enough for --burst.
_QUIET = 0.6
# One stop request can arrive twice: from the terminal or systemd, and again from a wrapper that passes it on.
_ECHO = 0.2
# The adapter has this long for its last acknowledgements. With the default grace, a stop fits into the usual 30 s.
_FAREWELL = 4.0
# Any replacement leaves a moment without a process, so the log says so only when that lasts.
_COMPLAIN_AFTER = 10.0
_COMPLAIN_EVERY = 60.0


def serve(
    start: Start, queues: Sequence[str], processes: int, retirement: Retirement, health: Health, *, burst: bool
) -> None:
    adapter, concurrency, grace = start.app.adapter, processes * start.threads, retirement.grace
    signals: list[float] = []  # when each stop signal came
    stopping = threading.Event()
    _on_signals(lambda number, frame: sys.exit(0))  # nothing runs yet
    with closing(Pool(start, processes, retirement, stopping)) as pool:
        watch = _ProcessWatch(pool.usual)
        pool.usual.start()
        while not pool.usual.wait_until_started(_TICK):
            watch.look()
        _on_signals(lambda number, frame: signals.append(time.monotonic()))
        worker = Worker(adapter, pool, queues=queues, concurrency=concurrency, stopping=stopping, verbose=start.verbose)
        log.info("Worker ready on %s; queues: %s; concurrency: %d.", adapter.name, ", ".join(queues), concurrency)
        backend = _in_background(adapter, worker)
        drained = _Drained(adapter, worker)
        health.phase = "working"
        while not (backend.done() or signals or pool.broken or (burst and drained())):
            health.turned_at = time.monotonic()
            health.hindrance = watch.look() or worker.why_features_wait()
            wait([backend], _TICK)

        health.phase, health.turned_at = "stopping", math.inf
        pool.stop()
        if signals and grace >= _AS_GOOD_AS_ENDLESS:
            log.info("Stopping once the running jobs have finished. A second signal cuts them off.")
        elif signals:
            log.info("Stopping. Running jobs have %g s to finish, and then go back to their queues.", grace)
        if not _jobs_end_within(grace, worker, signals):
            pool.abort()
        wait([backend], _FAREWELL)
    _on_signals(signal.SIG_IGN)  # Python drops its handlers while it exits
    if not backend.done():
        log.warning("The broker does not answer. It will hand out again what was not acknowledged.")
        logging.shutdown()
        os._exit(0)  # the adapter's threads would keep the process alive
    backend.result()
    if pool.broken:
        raise pool.broken


def _jobs_end_within(grace: float, worker: Worker, signals: list[float]) -> bool:
    """Wait for the running jobs, until the grace is over or a second signal comes."""
    deadline = time.monotonic() + grace
    while worker.idle_since() is None:
        signalled_again = bool(signals) and signals[-1] - signals[0] > _ECHO
        if signalled_again or time.monotonic() >= deadline:
            return False
        time.sleep(_TICK)
    return True


def _on_signals(handler: Callable[[int, FrameType | None], object] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _in_background(adapter: Adapter, worker: Worker) -> Future[None]:
    """Run the adapter's loop off the main thread, which keeps the signals."""
    future: Future[None] = Future()

    def work() -> None:
        try:
            require(adapter, Consuming).work(worker)
            if not worker.stopping.is_set():
                raise BrokerError(f"The worker for {adapter.name} stopped by itself; see its log above.")
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="unijob-backend", daemon=True).start()
    return future


class _ProcessWatch:
    """It says in the log when the worker has had no process that can run a job for a while."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._last_well = time.monotonic()
        self._complained_at: float | None = None

    def look(self) -> str | None:
        """Returns why no job can start."""
        reason, now = self._supervisor.why_no_job_can_start(), time.monotonic()
        # A process that retires after each job may be ready only between two looks.
        if reason is None or self._supervisor.last_lent_at > self._last_well:
            if self._complained_at is not None:
                log.info("A job process is ready, and jobs can start.")
            self._last_well, self._complained_at = now, None
        elif self._is_time_to_complain(now):
            log.warning("This worker has been unable to start a job for %.0f s. %s", now - self._last_well, reason)
            self._complained_at = now
        return reason

    def _is_time_to_complain(self, now: float) -> bool:
        if self._complained_at is None:
            return now - self._last_well >= _COMPLAIN_AFTER
        return now - self._complained_at >= _COMPLAIN_EVERY


class _Drained:
    """It tells when nothing has been due or running for a moment. It raises if the store can never be read."""

    def __init__(self, adapter: Adapter, worker: Worker) -> None:
        self._adapter = adapter
        self._worker = worker
        self._last_busy = time.monotonic()

    def __call__(self) -> bool:
        worker = self._worker
        if reason := worker.why_features_wait():
            if time.monotonic() - self._last_busy > timings.settle:
                raise StoreError(f"--burst gives up, and has run no job. {reason}")
            return False
        try:
            if worker.idle_since() is None or busy(self._adapter, worker.unpaused()):
                self._last_busy = time.monotonic()
        except BrokerError:  # the adapter's loop logs it, and reconnects
            self._last_busy = time.monotonic()
        idle_since = worker.idle_since()
        return idle_since is not None and time.monotonic() - max(idle_since, self._last_busy) > _QUIET
