"""What is measured: a way to send jobs and to start a worker."""

import contextlib
import sys
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from unijob._adapter.protocols import Counts, FailedSet, Inspecting, supports
from unijob._config.settings import settings
from unijob._matrix import actions
from unijob._serialization.parked import Parked
from unijob.errors import JobTimeout, UnsupportedOption


class Refused(Exception):
    """The set-up said that it cannot honour an option."""


@dataclass(frozen=True)
class Order:
    action: str
    mark: str
    queue: str = "default"
    priority: int | None = None
    delay: float | None = None
    timeout: float | None = None
    attempts: int | None = None
    coroutine: bool = False
    limited: bool = False


class ThroughUnijob:
    """unijob on the spec's URL. A subject for a backend alone has `send`, `command`, `remains` and `supplied`."""

    def __init__(self) -> None:
        self._jobs: Any = import_module("unijob._matrix.jobs")

    def send(self, order: Order) -> None:
        job = self._jobs.coroutine if order.coroutine else self._jobs.by_attempts[order.attempts]
        job = self._jobs.limited if order.limited else job
        using = job.using(queue=order.queue, priority=order.priority, wait=order.delay, timeout=order.timeout)
        try:
            with contextlib.suppress(OSError, JobTimeout):  # inline, the job's own error
                using.enqueue(order.action, order.mark)
        except UnsupportedOption as refusal:
            raise Refused(str(refusal).partition(": ")[2]) from None

    def command(self, queues: list[str]) -> list[str] | None:
        """The worker for these queues, one job at a time; None if jobs need no worker."""
        if not settings().adapter.has("work"):
            return None
        return [sys.executable, "-m", "unijob", "worker", "-A", "unijob._matrix.jobs", "-q", ",".join(queues)]

    def scheduler(self) -> list[str] | None:
        """The command that runs schedules; None if workers do."""
        return None

    def require_store(self) -> None:
        if not settings().opened_store:
            raise Refused("it needs store=")

    def remains(self) -> tuple[int, int]:
        """How many jobs the broker still has: waiting or held, and failed."""
        adapter = settings().adapter
        counts = adapter.counts(["default"])["default"] if supports(adapter, Inspecting) else Counts(0, 0, 0, 0)
        return sum(filter(None, [counts.ready, counts.delayed, counts.running])), self.parked()

    def parked(self) -> int:
        adapter = settings().adapter
        records: list[Parked] = list(getattr(adapter, "parked", []))

        def note(parked: Parked) -> bool:
            records.append(parked)
            return False

        if supports(adapter, FailedSet):
            adapter.sweep_parked(note)
        return sum(actions.spec()["name"] in str(parked.job) for parked in records)

    def supplied(self) -> list[str]:
        """The options that unijob provides here."""
        return sorted(settings().adapter.capabilities("default").supplied)
