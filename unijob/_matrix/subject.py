"""What is measured: a way to send jobs and to start a worker."""

import contextlib
import sys
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from unijob._adapter.protocols import Consuming, Counts, FailedSet, Inspecting, implements, require
from unijob._admin.cancel import cancel
from unijob._config.settings import settings
from unijob._features.flows.building import chain, group
from unijob._matrix import actions
from unijob._serialization.parked import Parked
from unijob.errors import JobTimeout, UnsupportedOption


class OptionRefused(Exception):
    """The set-up said that it cannot honour an option."""


@dataclass(frozen=True)
class Order:
    """One job that a probe asks for, in no backend's terms. It does `action`, and writes `mark` to the journal."""

    action: str
    mark: str
    queue: str = "default"
    priority: int | None = None
    delay: float | None = None
    timeout: float | None = None
    attempts: int | None = None
    coroutine: bool = False
    limited: bool = False
    rated: bool = False


class ThroughUnijob:
    """This subject is unijob on the spec's URL. A subject for a backend alone has the same methods."""

    def __init__(self) -> None:
        self._jobs: Any = import_module("unijob._matrix.jobs")

    def send(self, order: Order) -> Any:
        """Returns what `cancel` takes."""
        using = self._job_for(order).using(
            queue=self.queue(order.queue), priority=order.priority, wait=order.delay, timeout=order.timeout
        )
        try:
            with contextlib.suppress(OSError, JobTimeout):  # inline, the job's own error
                return using.enqueue(order.action, order.mark)
        except UnsupportedOption as refusal:
            raise OptionRefused(str(refusal).partition(": ")[2]) from None

    def _job_for(self, order: Order) -> Any:
        if order.limited:
            return self._jobs.limited
        if order.rated:
            return self._jobs.rated
        if order.coroutine:
            return self._jobs.coroutine
        return self._jobs.by_attempts[order.attempts]

    def queue(self, name: str) -> str:
        return name

    def cancel(self, sent: Any) -> None:
        cancel(sent.id)

    def send_flow(self) -> None:
        """Send two jobs side by side, and a third when both have finished."""
        job = self._jobs.by_attempts[None].using(queue=self.queue("default"))
        chain(group(job.prepare("a second", "member") for _ in range(2)), job.prepare("note", "last")).enqueue()

    def timer(self) -> dict[str, Any] | None:
        """The `seconds` until its backend looks for a killed worker's job, by which `setting`, and `then` what."""
        return None

    def default_limit(self) -> float | None:
        """The backend's own time limit for a job that has none. The probe has scaled that down."""
        return None

    def monitors(self, bench: Any) -> dict[str, bool] | None:
        """Whether each monitor shows a job that has run, or that waits."""
        return None

    def command(self, queues: list[str]) -> list[str] | None:
        """The worker for these queues, one job at a time; None if jobs need no worker."""
        if not implements(settings().adapter, Consuming):
            return None
        options = ["-q", ",".join(queues), "-t", str(actions.threads())]
        return [sys.executable, "-m", "unijob", "worker", "-A", "unijob._matrix.jobs", *options]

    def scheduler(self) -> list[str] | None:
        """The command that runs schedules; None if workers do."""
        return None

    def require_store(self) -> None:
        if not settings().opened_store:
            raise OptionRefused("it needs store=")

    def remains(self) -> tuple[int, int]:
        """How many jobs the broker still has: waiting or held, and failed."""
        adapter = settings().adapter
        counts = (
            require(adapter, Inspecting).counts(["default"])["default"]
            if implements(adapter, Inspecting)
            else Counts(0, 0, 0, 0)
        )
        return sum(filter(None, [counts.ready, counts.delayed, counts.running])), self.parked()

    def parked(self) -> int:
        adapter = settings().adapter
        records: list[Parked] = list(getattr(adapter, "parked", []))

        def note(parked: Parked) -> bool:
            records.append(parked)
            return False

        if implements(adapter, FailedSet):
            require(adapter, FailedSet).sweep_parked(note)
        return sum(actions.spec()["name"] in str(parked.job) for parked in records)

    def supplied(self) -> list[str]:
        """The options that unijob provides here."""
        return sorted(settings().adapter.capabilities("default").supplied)
