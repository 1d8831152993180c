"""Starting, retiring and replacing job processes, and lending out their slots."""

import logging
import math
import threading
import time
from dataclasses import dataclass

from unijob._worker.messages import Start
from unijob._worker.process import JobProcess
from unijob._worker.slot import Died, Slot
from unijob.errors import ConfigurationError

log = logging.getLogger("unijob")

_EXIT_TIME = 5.0
_STARTS = 5
_RETIRING = 3  # or as many as serve, if those are more


@dataclass(frozen=True)
class Retirement:
    """When a process takes no more jobs, and how long those of one with a stuck job then have."""

    grace: float
    max_jobs: int | None = None
    max_memory: int | None = None


class _Child:
    def __init__(self, process: JobProcess) -> None:
        self.process = process
        self.slots = [Slot(process, number) for number in range(len(process.channels))]
        self.free = self.slots[::-1]
        """A stack, so that no more threads hold connections than the load needs."""
        self.jobs = 0
        self.kill_at = math.inf

    @property
    def idle(self) -> bool:
        return len(self.free) == len(self.slots)


class Supervisor:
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
        self._start, self._size, self._retirement, self._spare = start, size, retirement, spare
        self._stop_pipe, self._stopping = stop_pipe, stopping
        self._changed = threading.Condition(threading.Lock())
        self._children: dict[JobProcess, _Child] = {}
        self._serving: list[_Child] = []
        self._waiting = self._failed_starts = 0
        self.broken: ConfigurationError | None = None

    def start(self) -> None:
        with self._changed:
            self._replenish()
        try:
            for child in self._serving:
                child.slots[0].wait_until_ready()
        except Died as died:
            raise ConfigurationError(f"A job process {died} while loading the application; see above.") from None
        if self.broken:
            raise self.broken
        if (most := self._retirement.max_memory) and (size := self._serving[0].process.memory) > most:
            log.warning(
                "A job process takes %.0f MB before its first job, which is above --max-memory. So each is replaced "
                "as soon as one of its jobs ends, and that is slow. Raise the limit.",
                size / 1e6,
            )

    def acquire(self) -> Slot | None:
        """Wait for a slot in the process that is least busy. None if the worker is stopping."""
        while slot := self._next():
            try:
                slot.wait_until_ready()
            except Died:
                self.release(slot, ran=False)
                continue
            self._failed_starts = 0
            if not self._stopping.is_set() and self._count_job(slot):
                return slot
            self.release(slot, ran=False)
        return None

    def release(self, slot: Slot, *, ran: bool = True) -> None:
        child, limits = self._children[slot.process], self._retirement
        too_large = ran and limits.max_memory and slot.process.memory > limits.max_memory
        with self._changed:
            child.free.append(slot)
            if too_large:
                self._retire(child, "is above --max-memory")
            elif slot.process.runs_at_end is not None or (self._spare and not self._waiting):
                self._retire(child)
            if child.idle and child not in self._serving:
                self._let_go(child)
            if self._waiting:
                self._changed.notify()

    def while_stuck(self, slot: Slot) -> None:
        """Retire the process, and kill it when its other jobs have ended, or their grace has."""
        child = self._children[slot.process]
        with self._changed:
            child.kill_at = min(child.kill_at, time.monotonic() + self._retirement.grace)
            why = f"has a job that does not stop, {slot.job}" if len(child.slots) > 1 else None
            self._retire(child, why, logging.WARNING)
            slot.process.has_stuck_job = True
            alone = sum(each.stuck for each in child.slots) + len(child.free) >= len(child.slots)
        if alone or time.monotonic() >= child.kill_at:
            slot.process.end()

    def kill(self) -> None:
        for process in list(self._children):
            if process.alive:
                process.kill()

    def close(self) -> None:
        with self._changed:
            processes = list(self._children)
        for process in processes:
            process.dismiss()
        deadline = time.monotonic() + _EXIT_TIME
        for process in processes:
            process.close(max(deadline - time.monotonic(), 0))

    def _count_job(self, slot: Slot) -> bool:
        """Returns whether its process may still take one."""
        if not (most := self._retirement.max_jobs):
            return True
        with self._changed:
            child = self._children[slot.process]
            child.jobs += 1
            if child.jobs == most:
                self._retire(child, "has taken --max-jobs jobs")
            return child.jobs <= most

    def _next(self) -> Slot | None:
        with self._changed:
            while not (self._stopping.is_set() or self.broken):
                child = max(self._serving, key=lambda each: len(each.free), default=None)
                if child and not child.process.alive:
                    self._retire(child)
                    if child.idle:
                        self._let_go(child)
                elif child and child.free:
                    return child.free.pop()
                elif not self._add():
                    self._waiting += 1
                    self._changed.wait(0.25)
                    self._waiting -= 1
        return None

    # These are called with the lock held.

    def _retire(self, child: _Child, why: str | None = None, level: int = logging.INFO) -> None:
        if child not in self._serving:
            return
        if why:
            log.log(level, "A job process %s. It takes no more jobs, and another replaces it.", why)
        self._serving.remove(child)
        self._failed_starts += not child.process.ready
        if self._failed_starts >= _STARTS * self._size:
            self.broken = ConfigurationError("New job processes keep dying while they load the application; see above.")
        self._replenish()

    def _let_go(self, child: _Child) -> None:
        def see_off() -> None:
            child.process.dismiss()
            child.process.close(_EXIT_TIME)
            with self._changed:
                del self._children[child.process]
                self._replenish()

        threading.Thread(target=see_off, name="unijob: retiring", daemon=True).start()

    def _replenish(self) -> None:
        while not self._spare and self._add():
            pass
        self._changed.notify_all()

    def _add(self) -> bool:
        """Retiring processes are bounded too, so a replacement may have to wait until one has left."""
        full = len(self._serving) >= self._size or len(self._children) >= self._size + max(self._size, _RETIRING)
        if full or self._stopping.is_set() or self.broken:
            return False
        try:
            child = _Child(JobProcess(self._start, self._stop_pipe))
        except OSError as error:  # a deploy may have deleted the folder, or the interpreter
            self.broken = ConfigurationError(f"A job process cannot be started ({error}); start the worker again.")
            self._stopping.set()
            return False
        self._children[child.process] = child
        self._serving.append(child)
        return True
