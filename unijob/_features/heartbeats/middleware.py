"""Showing a worker, its long runs and its counts in the store. No job causes a write of its own."""

import mmap
import os
import platform
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from unijob._adapter.base import Adapter
from unijob._config.settings import settings
from unijob._execute.interrupt import runs
from unijob._features.base import backend_name
from unijob._features.heartbeats.records import Beat, Heartbeats, Running
from unijob._job.outcome import Outcome
from unijob._middleware import Execution, Middleware, Role
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import StoreError
from unijob.store.base import Store

_LOOK_EVERY = 0.5
_LONG = 2.0  # so that a run shows by the time that it is 3 s old
_TIDY_EVERY = 60.0
_END_PATIENCE = 0.25
_SUCCEEDED, _FAILED = 0, 1  # their places in a pulse's counts


class Heartbeat(Middleware):
    always = True

    def __init__(self) -> None:
        self._pulse: _Pulse | None = None

    def around_run(self, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        pulse = self._pulse
        is_new_process = not pulse or pulse.pid != os.getpid()  # such as one of a stock worker's pool
        if is_new_process and execution.store and not execution.adapter.in_process:
            self._pulse = _Pulse(execution.store, execution.adapter, None, pulse)
        return proceed()

    def after_run(self, execution: Execution, outcome: Outcome) -> None:
        if self._pulse and not execution.adapter.in_process:
            if outcome.kind == "succeeded":
                self._pulse.counts[_SUCCEEDED] += 1
            elif outcome.kind in ("retried", "parked"):
                self._pulse.counts[_FAILED] += 1
            if self._pulse.inherited:
                self._pulse.end_of_run()

    @contextmanager
    def in_worker(self, role: Role) -> Iterator[None]:
        store = settings().store_if_any() if role.adapter and not role.adapter.in_process else None
        if not (role.adapter and store):
            yield
            return
        pulse = self._pulse = _Pulse(store, role.adapter, role, None)
        try:
            yield
        finally:
            self._pulse = None
            pulse.stop()


class _Pulse:
    """The heartbeat of one process."""

    def __init__(self, store: Store, adapter: Adapter, role: Role | None, parents: "_Pulse | None") -> None:
        self.pid, self._role, self._backend = os.getpid(), role, backend_name(adapter)
        self._store, self._heartbeats, self._started = store, Heartbeats(store), time.time()
        self.inherited = parents is not None
        """Whether its parent reports its counts. They are in shared memory, since RQ forks for each job."""
        self.counts: memoryview = parents.counts if parents else _shared_counts()
        self._reported = [0, 0]
        self._beating = threading.Lock()
        self._entry: str | None = None
        self._shown: list[Running] = []
        self._next_beat = self._next_count = self._next_tidy = 0.0
        self._periodic = Periodic("Showing that this worker lives", self._beat, _LOOK_EVERY).start(at_once=bool(role))

    def end_of_run(self) -> None:
        """The process may exit before its next beat, and its run would then show for a while."""
        if self._shown:
            beat = threading.Thread(target=self._periodic.run_once, name="unijob: Ending a run", daemon=True)
            beat.start()
            beat.join(_END_PATIENCE)  # a slow store must not hold up the next job

    def stop(self) -> None:
        self._periodic.stop(1)
        with suppress(StoreError):
            if not self._periodic.failing:
                self._report_counts()
                self._heartbeats.replace(self._entry, None)

    def _beat(self) -> None:
        with self._beating:  # the end of a run beats too, and two at once would each leave an entry
            self._beat_alone()

    def _beat_alone(self) -> None:
        now, long = time.monotonic(), self._long_runs()
        if self._role and now >= self._next_tidy:
            self._heartbeats.forget_the_dead()
            self._next_tidy = now + _TIDY_EVERY
        if long != self._shown or now >= self._next_beat:
            if self._role or long or self._entry:
                self._entry = self._heartbeats.replace(self._entry, self._describe(long))
            self._shown, self._next_beat = long, now + timings.lease / 3
        if not self.inherited and now >= self._next_count:
            self._report_counts()
            self._next_count = now + timings.lease / 3

    def _long_runs(self) -> list[Running]:
        long_ago, found = time.time() - _LONG, []
        for run in sorted(runs(), key=lambda run: run.began):
            if run.began <= long_ago:
                job, began = run.envelope, run.began + self._store.skew
                found.append(Running(job.id, job.job, job.queue, job.attempt, began, job.flow))
        return found

    def _describe(self, long: list[Running]) -> Beat | None:
        beat = Beat(
            host=platform.node(),
            pid=self.pid,
            backend=self._backend,
            started=self._started + self._store.skew,
            runs=long,
        )
        if not self._role:
            beat.parent = os.getppid()
            return beat if long else None
        beat.stock, beat.slots = self._role.stock, self._role.serving.slots
        if self._role.serving.queues is not None:
            beat.queues = list(self._role.serving.queues)
        return beat

    def _report_counts(self) -> None:
        counts = list(self.counts)
        if counts != self._reported:
            succeeded = counts[_SUCCEEDED] - self._reported[_SUCCEEDED]
            failed = counts[_FAILED] - self._reported[_FAILED]
            self._heartbeats.count(succeeded, failed)
            self._reported = counts


def _shared_counts() -> memoryview:
    """Return two 64-bit integers that a forked child shares with this process."""
    return memoryview(mmap.mmap(-1, 16)).cast("q")
