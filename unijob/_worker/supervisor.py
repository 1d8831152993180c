"""Starting, retiring and replacing job processes, and lending out their slots."""

import logging
import math
import threading
import time
from dataclasses import dataclass

from unijob._execute.deadline import CLEAN_UP_TIME
from unijob._worker.control import PING, PING_LOOP
from unijob._worker.messages import Start
from unijob._worker.process import JobProcess
from unijob._worker.slot import Slot
from unijob.errors import ConfigurationError

log = logging.getLogger("unijob")

_EXIT_TIME = 5.0
_FAILED_STARTS = 5  # in a row, for each process, after which the worker gives up
_RETIRING = 3  # or as many as serve, if those are more
_LOOK_EVERY = 0.25
_FLUSH_AT_A_STOP = 0.8  # with the last acknowledgements, a stop takes at most 5 s more than its grace


@dataclass(frozen=True)
class Retirement:
    """When a process takes no more jobs. `grace` is also how long a stuck job may keep the others from running."""

    grace: float
    max_jobs: int | None = None
    max_memory: int | None = None


class _Child:
    """What the supervisor knows of one job process."""

    def __init__(self, process: JobProcess, max_jobs: int | None) -> None:
        self.process = process
        self.slots = [Slot(process, number) for number in range(len(process.channels))]
        self.free = self.slots[::-1]
        """A stack, so that no more threads hold connections than the load needs."""
        self.jobs_left = max_jobs or math.inf
        self.booked: set[Slot] = set()
        """With --max-jobs, the lent slots that have each been promised one of the jobs that are left."""
        self.retired = False

    @property
    def idle(self) -> bool:
        return len(self.free) == len(self.slots)

    @property
    def can_lend(self) -> bool:
        return self.process.ready and bool(self.free) and len(self.booked) < self.jobs_left


class Supervisor:
    """It lends only slots whose process has loaded the application, so a job that has one starts at once."""

    def __init__(
        self,
        start: Start,
        size: int,
        retirement: Retirement,
        stop_pipe: int,
        stopping: threading.Event,
        *,
        spare: bool = False,
    ) -> None:
        """`spare` processes are started when a job needs one, and leave when no job does."""
        self._start = start
        self._size = size
        self._retirement = retirement
        self._stop_pipe = stop_pipe
        self._stopping = stopping
        self._spare = spare
        self._changed = threading.Condition(threading.Lock())
        self._children: dict[JobProcess, _Child] = {}
        self._serving: list[_Child] = []
        self._failed_starts = 0
        self._has_started = spare
        self.last_lent_at = time.monotonic()
        self.waiting = 0
        """How many threads wait for a slot."""
        self.broken: ConfigurationError | None = None

    def start(self) -> None:
        with self._changed:
            self._replenish()

    def wait_until_started(self, seconds: float) -> bool:
        """Returns whether all of the first processes have loaded the application. Raises if one could not."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.broken or self._all_loaded(), seconds):
                return False
            if self.broken:
                raise self.broken
            self._has_started = True
            size = self._serving[0].process.memory
        if self._retirement.max_memory and size > self._retirement.max_memory:
            log.warning(
                "A job process takes %.0f MB before its first job, which is above --max-memory. So each is replaced "
                "as soon as one of its jobs ends, and that is slow. Raise the limit.",
                size / 1e6,
            )
        return True

    def why_no_job_can_start(self) -> str | None:
        """None if a process serves, however busy it is."""
        with self._changed:
            if self._serving and not self._has_started and not self._all_loaded():
                return "A job process is still loading the application."
            if any(child.process.ready for child in self._serving):
                return None
            if self._serving:
                return "No job process has finished loading the application."
            return "All job processes are retiring, and no new one starts until one of them has ended its jobs."

    def acquire(self) -> Slot | None:
        """Wait for a slot in the process that is least busy. None if the worker is stopping."""
        with self._changed:
            while not self._stopping.is_set():
                child = self._least_busy()
                if child is None:
                    self._wait_for_a_change()
                elif child.process.alive:
                    slot = child.free.pop()
                    if self._retirement.max_jobs:
                        child.booked.add(slot)
                    self.last_lent_at = time.monotonic()
                    return slot
                else:
                    self._retire(child)
        return None

    def keep(self, slot: Slot) -> bool:
        """Whether a lent slot can start another job. If so, that job is promised to it."""
        child = self._children[slot.process]
        if not self._retirement.max_jobs:
            return not child.retired
        with self._changed:
            if child.retired or (slot not in child.booked and len(child.booked) >= child.jobs_left):
                return False
            child.booked.add(slot)
            return True

    def release(self, slot: Slot) -> None:
        child = self._children[slot.process]
        with self._changed:
            child.free.append(slot)
            child.booked.discard(slot)
            if child.retired:
                self._let_go_if_idle(child)
            elif self.waiting:
                self._changed.notify()
            elif self._spare:
                self._retire(child)

    def before_run(self, slot: Slot) -> None:
        if not self._retirement.max_jobs:
            return
        child = self._children[slot.process]
        with self._changed:
            child.booked.discard(slot)
            child.jobs_left -= 1
            if not child.jobs_left:
                self._retire(child, "has taken --max-jobs jobs")

    def after_run(self, slot: Slot) -> None:
        process, max_memory = slot.process, self._retirement.max_memory
        if process.has_ended:
            with self._changed:
                self._retire(self._children[process])
        elif max_memory and process.memory > max_memory:
            with self._changed:
                self._retire(self._children[process], "is above --max-memory")

    def while_stuck(self, slot: Slot) -> None:
        """Retire the process of a job that does not stop, and kill it once it has no healthy job left."""
        child = self._children[slot.process]
        with self._changed:
            self._retire(child)
            slot.process.has_stuck_job = True
            others = [each for each in child.slots if not each.stuck and each not in child.free]
        if not self._any_can_go_on(others):
            slot.process.flush()
            slot.process.end()
        elif not slot.reported_as_stuck:
            slot.reported_as_stuck = True
            log.warning(
                "A job process has a job that does not stop, %s. It takes no more jobs, and is killed when its "
                "other jobs have ended. Until then that job keeps its place under any limit, and its retry waits.",
                slot.job_title,
            )

    def kill(self) -> None:
        processes = [process for process in list(self._children) if process.alive]
        flushing = [threading.Thread(target=process.flush, daemon=True) for process in processes]
        for thread in flushing:
            thread.start()
        deadline = time.monotonic() + _FLUSH_AT_A_STOP
        for thread in flushing:
            thread.join(max(deadline - time.monotonic(), 0))
        for process in processes:
            if process.alive:
                process.kill()

    def wake_all(self) -> None:
        """Let those who wait for a slot see that the worker is stopping."""
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            processes = list(self._children)
        for process in processes:
            process.dismiss()
        deadline = time.monotonic() + _EXIT_TIME
        for process in processes:
            process.close(max(deadline - time.monotonic(), 0))

    def _any_can_go_on(self, slots: list[Slot]) -> bool:
        """A stuck job that holds the GIL, or blocks the event loop, keeps its neighbours from ever ending."""
        if not slots:
            return False
        question = PING_LOOP if all(slot.runs_async_job for slot in slots) else PING
        return slots[0].process.control.unanswered_for(question) < max(self._retirement.grace, CLEAN_UP_TIME)

    def _watch_it_load(self, child: _Child) -> None:
        loaded = child.process.wait_until_loaded()
        with self._changed:
            if loaded:
                self._failed_starts = 0
                self._changed.notify_all()
                if self._spare and not self.waiting and child.idle:  # its job has found another meanwhile
                    self._retire(child)
                return
            self._failed_starts += 1
            if not self._has_started:
                how = child.process.how_it_ended
                self.broken = ConfigurationError(f"A job process {how} while loading the application; see above.")
            elif self._failed_starts >= _FAILED_STARTS * self._size:
                self.broken = ConfigurationError(
                    "New job processes keep dying while they load the application; see above."
                )
            self._retire(child)

    def _see_off(self, child: _Child) -> None:
        child.process.dismiss()
        child.process.close(_EXIT_TIME)
        with self._changed:
            del self._children[child.process]
            self._replenish()

    # These are called with the lock held.

    def _all_loaded(self) -> bool:
        return all(child.process.ready for child in self._serving)

    def _least_busy(self) -> _Child | None:
        best = None
        for child in self._serving:
            if child.can_lend and (best is None or len(child.free) > len(best.free)):
                best = child
        return best

    def _wait_for_a_change(self) -> None:
        self.waiting += 1
        if self._spare and self.waiting > sum(1 for child in self._serving if child.idle):
            self._add()
        self._changed.wait(_LOOK_EVERY)
        self.waiting -= 1

    def _retire(self, child: _Child, why: str | None = None) -> None:
        if child.retired:
            return
        if why:
            log.info("A job process %s. It takes no more jobs, and another replaces it.", why)
        child.retired = True
        self._serving.remove(child)
        self._let_go_if_idle(child)
        self._replenish()

    def _let_go_if_idle(self, child: _Child) -> None:
        if child.idle:
            threading.Thread(target=self._see_off, args=[child], name="unijob: retiring", daemon=True).start()

    def _replenish(self) -> None:
        while not self._spare and self._add():
            pass
        self._changed.notify_all()

    def _add(self) -> bool:
        """Retiring processes are bounded too, so a replacement may have to wait until one has left."""
        most_with_retiring = self._size + max(self._size, _RETIRING)
        full = len(self._serving) >= self._size or len(self._children) >= most_with_retiring
        if full or self._stopping.is_set() or self.broken:
            return False
        try:
            child = _Child(JobProcess(self._start, self._stop_pipe), self._retirement.max_jobs)
        except OSError as error:  # a deploy may have deleted the folder, or the interpreter
            self.broken = ConfigurationError(f"A job process cannot be started ({error}); start the worker again.")
            self._stopping.set()
            return False
        self._children[child.process] = child
        self._serving.append(child)
        threading.Thread(target=self._watch_it_load, args=[child], name="unijob: loading", daemon=True).start()
        return True
