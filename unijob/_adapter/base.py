"""The class that every adapter extends."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING

from unijob._adapter.capabilities import Capabilities
from unijob._adapter.waiting import Choose, Move
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import ConfigurationError

if TYPE_CHECKING:
    from unijob._worker.worker import Worker


@dataclass(frozen=True)
class Counts:
    """The jobs of one queue; None where the broker cannot tell. A delayed job that is due counts as ready."""

    ready: int | None
    delayed: int | None
    running: int | None
    failed: int | None


@dataclass(frozen=True)
class Verdict:
    """Whether a backend is drained; None where it cannot tell. `note` says what no count shows, and what to do."""

    drained: bool | None
    note: str | None = None


class Adapter(ABC):
    """Moves envelopes for one backend, and decides nothing.

    An adapter that is chosen by URL is built as `cls(url, prefix)`, and must not touch the network there.
    """

    name: str
    """Shown in messages, so it holds no password."""

    in_caller = False
    """Whether `send` runs the job."""

    in_process = False
    """Whether its jobs live and die with this process."""

    shares_callers_state = False
    """Whether its jobs run on a thread whose connections belong to somebody else."""

    batch_size = 500
    """The most envelopes that `send` gets at once."""

    store_scope = ""
    """What tells this application from others that imply the same store, such as a host's key prefix."""

    @abstractmethod
    def capabilities(self, queue: str) -> Capabilities:
        """What is honoured on that queue."""

    @abstractmethod
    def send(self, envelopes: Sequence[Envelope]) -> None:
        """Hand them to the broker, in order, and return once it has confirmed them all.

        Called from any thread, and after a fork. Raises `BrokerError` within 10 s when the broker doesn't answer.
        """

    @abstractmethod
    def park(self, parked: Parked) -> None:
        """Add a record to the failed set."""

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        """`send`, for jobs that were accepted earlier, such as retries. With `front`, they have had their turn.

        A full broker should still take these, and one that is slow to confirm should be waited for.
        """
        self.send(envelopes)

    def work(self, worker: Worker) -> None:
        """Run the backend's worker until `worker.stopping` is set and every delivery is acknowledged."""
        raise self._lacks("has no worker to start")

    def worker_command(self, queues: Sequence[str]) -> str | None:
        """The stock command that serves these queues, for an adapter whose jobs don't run by `unijob worker`."""
        return None

    def risks(self, queues: Sequence[str]) -> list[str]:
        """Each way in which this set-up can lose a job, with the setting that mends it. It may ask the broker."""
        return []

    def destroy(self) -> None:
        """Delete all that the broker holds under this adapter's prefix. `unijob probe` cleans up with it."""
        raise ConfigurationError(f"{self.name} cannot delete its jobs.")

    def queues(self) -> list[str]:
        """The queues that the broker knows of."""
        return []

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        raise self._lacks("cannot count jobs from another process")

    def busy(self, queues: Sequence[str]) -> bool:
        """Whether a job on these queues is due or running."""
        return any(each.ready or each.running for each in self.counts(queues).values())

    def sweep_parked(self, visit: Callable[[Parked], bool]) -> None:
        """Call `visit` with each record that is in the failed set now, and remove it if that returns True."""
        raise self._lacks("has no failed set that another process can read")

    def find_parked(self, id: str, visit: Callable[[Parked], bool]) -> None:
        """`sweep_parked`, for the records of one job."""
        self.sweep_parked(lambda parked: parked.id == id and visit(parked))

    def prefixes(self) -> list[str] | None:
        """The prefixes that applications use on this broker; None where it cannot tell."""
        return None

    def sweep_waiting(self, queues: Sequence[str], choose: Choose, move: Move) -> None:
        """Show `choose` each message that waits now, in its order, and leave it as it is if that returns None.

        Take the others from the workers' reach, at most 500 at a time, pass `move` the envelopes that `choose` gave
        for them, and delete them once that returns. If it raises, or the process is killed, they must come back.
        """
        raise self._lacks("cannot hand over its waiting jobs")

    def verdict(self, queues: Sequence[str]) -> Verdict:
        """Asked when no count is above 0."""
        if any(None in astuple(each) for each in self.counts(queues).values()):
            return Verdict(None, "Its broker cannot count all jobs. Stop its workers, and rely on the other counts.")
        return Verdict(True)

    def store(self) -> str | Callable[[], object] | None:
        """Where the store is unless one is configured: a SQLAlchemy URL, or a function that gives a Redis client."""
        return None

    def place(self) -> Hashable:
        """Equal for two adapters that hold the same jobs. It may look a host's name up."""
        return self.name

    def has(self, method: str) -> bool:
        """Whether this adapter implements one of the optional methods."""
        return getattr(type(self), method) is not getattr(Adapter, method)

    def _lacks(self, what: str) -> ConfigurationError:
        return ConfigurationError(
            f"{self.name} {what}. Name a backend with a broker in --url, configure(...) or UNIJOB_URL, "
            "such as huey+sqlite:///jobs.db."
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"
