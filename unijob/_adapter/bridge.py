"""What a bridge tells the core about a host's own tasks, which then travel and wait as jobs."""

from abc import ABC, abstractmethod
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from unijob._adapter.base import Adapter
from unijob._adapter.tasks import NativeSchedule
from unijob._adapter.waiting import Native
from unijob._serialization.envelope import DEFAULT_PRIORITY, DEFAULT_QUEUE
from unijob._serialization.parked import Failure

T = TypeVar("T")

# Where each further level begins, on either side of the default priority. People choose round numbers.
_MORE_URGENT = (2, 10, 50, 100)
_LESS_URGENT = (10, 50, 100)


@dataclass(frozen=True, kw_only=True)
class HostTask:
    """How the host declares a task."""

    name: str
    function: Callable[..., Any]
    """Its signature is what an override's functions are called by."""
    queue: str = DEFAULT_QUEUE
    priority: int = DEFAULT_PRIORITY
    timeout: float | None = None
    """The seconds after which the host's worker would have killed it."""
    at_most_once: bool = False
    """Whether the host acknowledges it as it starts, so that a run that is cut off is not repeated."""
    needs: dict[str, str] = field(default_factory=dict)
    """For each option that an override has to give it, a sentence that says why, and what to write."""
    changes: Sequence[str] = ()
    """A sentence for each way in which it behaves differently on the bridge."""


class TaskMessage(Struct, kw_only=True):
    """One message of the host's, whole, with what its broker would have made of it."""

    name: str
    id: str
    content: bytes
    """JSON. Only the bridge reads it."""
    queue: str = DEFAULT_QUEUE
    priority: int = DEFAULT_PRIORITY
    has_priority: bool = False
    """Whether anybody asked for that priority. If not, a backend without priorities can take the task."""
    due: datetime | None = None
    expires: datetime | None = None
    timeout: float | None = None
    attempt: int = 1

    def __repr__(self) -> str:
        return f"TaskMessage(name={self.name!r}, id={self.id!r})"

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return [("name", self.name), ("id", self.id)]


class Ending(Enum):
    """How a run has ended, in the host's eyes."""

    SUCCEEDED = auto()
    FAILED = auto()
    """It is parked, unless it has sent itself again."""
    EXPECTED = auto()
    """It has failed or been dropped in a way that the host expects, so it is not parked."""
    REQUEUED = auto()
    """The host's worker would have given the message back to its broker."""
    POSTPONED = auto()
    """Its function was not called, since a storage of the host's is down. It is tried again soon."""


class TaskResult(Struct, frozen=True):
    ending: Ending
    value: object = None
    error: BaseException | None = None
    content: bytes | None = None
    """For a task that is requeued, its message as the host's broker would deliver it again."""


class Stop(Enum):
    """Why unijob, and not the host's own code, has ended a task."""

    EXPIRED = auto()
    REVOKED = auto()
    """It was cancelled or discarded before it started."""
    TERMINATED = auto()
    """It was cancelled as it ran."""
    TIMED_OUT = auto()
    KILLED = auto()
    """Its process died, or its worker cut it off."""
    UNKNOWN = auto()
    """No worker has a task of that name."""
    REFUSED = auto()
    """It could not be started, or not be sent again."""


class TaskRun(Protocol):
    """What a bridge may use while it runs a task."""

    attempt: int
    """It is 1 again after `unijob failed retry`, whatever the message says."""
    revived: bool
    """Whether this is the first run after `unijob failed retry`, so that the message's count and age start anew."""

    redelivered: bool
    """Whether an earlier run of this message was cut off."""

    def call_own_code(self, function: Callable[[], T]) -> T:
        """Call the task's function through this. There, a send that fails raises.

        Any other send of the run continues it, like a retry or a callback. If that fails, it is made again before
        the run is acknowledged.
        """

    taken_over: bool
    """Whether a job has the task's name. Then call `run_as_job` in the place of the task's function."""

    def run_as_job(self, native: Native, content: bytes) -> object:
        """Give the call to that job, as `deliver_native` does."""

    def raising_after(self, seconds: float, error: type[BaseException], function: Callable[[], T]) -> T:
        """Call `function`, and raise `error` in it once it has run for so long."""


class Bridge(ABC):
    """Stands between a host's library and unijob, in the place of the host's broker and worker."""

    name: str
    """Stored with each message, such as "celery"."""
    application: str
    """What messages call the host. A bridge takes the place of an earlier one for the same application."""
    grace: float | None = None
    """How long the host's worker waits for a running task as it stops. None is without limit."""

    @abstractmethod
    def load(self) -> None:
        """Import the modules that the host's worker would."""

    @abstractmethod
    def task_names(self) -> Iterable[str]:
        """Those of the application's own tasks."""

    @abstractmethod
    def task(self, name: str) -> HostTask | None:
        """Describe a task, if this process has it. This imports nothing."""

    @abstractmethod
    def queues(self) -> Iterable[str]:
        """Every queue that the host's settings name."""

    @abstractmethod
    def is_own(self, adapter: Adapter) -> bool:
        """Whether the adapter is attached to this very host. A task that is routed there is sent natively."""

    @abstractmethod
    def describe(self, content: bytes, queue: str) -> TaskMessage:
        """Read a `Native.content` that waits on that queue of the host's own broker."""

    @abstractmethod
    def send_natively(self, content: bytes, *, revived: bool) -> None:
        """Publish a message on the host's own broker. Raises `BrokerError`."""

    @abstractmethod
    def arguments(self, content: bytes) -> tuple[Sequence[Any], dict[str, Any]]:
        """Decode a message's arguments, under the host's own settings."""

    @abstractmethod
    def run(self, content: bytes, run: TaskRun) -> TaskResult:
        """Run a message by the host's own code. If this raises, the host is told of the end by `tell`."""

    @abstractmethod
    def tell(self, content: bytes, stop: Stop, error: Failure | None) -> None:
        """Do what the host's worker does when a task ends in that way. What this sends is watched, as in a run."""

    def schedules(self) -> Iterable[NativeSchedule]:
        """The periodic tasks that the host's worker sent. One without `times` is asked each minute."""
        return ()

    def tick(self, task: str, id: str, at: datetime | None) -> TaskMessage | None:
        """Make the message of a periodic task, unless its own test rejects that moment. A run on request has none."""
        return None

    def why_no_retry(self, content: bytes) -> str | None:
        """Why a task that the host has counted as failed cannot be sent again."""
        return None

    def problems(self) -> list[str]:
        """A sentence for each of the host's settings that the bridge refuses."""
        return []

    def notes(self) -> list[str]:
        """For `check`: a sentence for each thing that is still on the old broker's server, or that it cannot see."""
        return []

    def worker_defaults(self) -> dict[str, int]:
        """What the host's settings give for `unijob worker`: any of concurrency, max_jobs and max_memory (bytes)."""
        return {}

    def around_worker(self) -> AbstractContextManager[object]:
        """Stands around the life of a worker."""
        return nullcontext()

    def around_tasks(self) -> AbstractContextManager[object]:
        """Stands around the life of each process that runs tasks."""
        return nullcontext()

    @staticmethod
    def priority_for(urgency: float) -> int:
        """Give our priority for a host whose own is any number. The larger runs first, and 0 is the default.

        The scale is fixed, since each process may know other tasks. Two numbers can share a level, but never swap.
        """
        if urgency > 0:
            return DEFAULT_PRIORITY - 1 - bisect(_MORE_URGENT, urgency)
        if urgency < 0:
            return DEFAULT_PRIORITY + 1 + bisect(_LESS_URGENT, -urgency)
        return DEFAULT_PRIORITY

    @classmethod
    def notes_on_priorities(cls, urgencies: dict[str, float]) -> list[str]:
        """Name the tasks whose different priorities become one."""
        levels: dict[int, dict[str, float]] = defaultdict(dict)
        for name, urgency in sorted(urgencies.items()):
            levels[cls.priority_for(urgency)][name] = urgency
        return [
            f"{', '.join(tasks)}: Their different priorities all become {level}. To part them, override their priority."
            for level, tasks in levels.items()
            if len(set(tasks.values())) > 1
        ]
