"""What an adapter may do besides sending. It implements a protocol by having that protocol's methods."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cache
from typing import Any, Protocol, TypeVar, cast

from unijob._adapter.base import Adapter
from unijob._adapter.tasks import NativeSchedule, NativeTask
from unijob._adapter.waiting import Choose, Move, Waiting
from unijob._serialization.parked import Parked
from unijob.errors import ConfigurationError

P = TypeVar("P")

Visit = Callable[[Parked], bool]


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


class Consuming(Protocol):
    def work(self, worker: Any) -> None:
        """Serve a `Worker` until its `stopping` is set and every delivery is acknowledged."""


class Inspecting(Protocol):
    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        """Count the jobs of each queue."""


class ListingQueues(Protocol):
    def queues(self) -> Iterable[str]:
        """Name the queues that the broker knows of."""


class ListingPrefixes(Protocol):
    def prefixes(self) -> list[str]:
        """Name the prefixes that the broker knows of, so that `status` can point to a mistyped one."""


class TellingIfBusy(Protocol):
    def busy(self, queues: Sequence[str]) -> bool:
        """Tell whether a job on these queues is due or running, where the counts cannot."""


class TellingIfDrained(Protocol):
    def verdict(self, queues: Sequence[str]) -> Verdict:
        """Tell whether it is drained, when no count is above 0."""


class Promoting(Protocol):
    def promote_due(self) -> None:
        """Move the delayed jobs that are due to their queues. A stock worker calls it in the background."""


class Browsing(Protocol):
    """It reads waiting messages without taking them."""

    def browse(self, queue: str, *, delayed: bool) -> Iterator[Waiting]:
        """The ready ones or the delayed ones, in the order in which they would run. It reads as far as it is asked."""

    def heads(self, queue: str) -> Iterable[Waiting]:
        """A few messages, among which is the ready one that has waited longest."""


class FailedSet(Protocol):
    def sweep_parked(self, visit: Visit) -> None:
        """Call `visit` with each record that is in the failed set now, and remove it if that returns True."""


class FindingParked(Protocol):
    def find_parked(self, id: str, visit: Visit) -> None:
        """Do what `sweep_parked` does for the records of one job, without reading the others."""


class PagingParked(Protocol):
    def parked_page(self, after: str, most: int) -> tuple[list[Parked], str]:
        """Give about so many records, and the `after` of the next page. That is empty at both ends."""


class Migrating(Protocol):
    def sweep_waiting(self, queues: Sequence[str], choose: Choose, move: Move) -> None:
        """Show `choose` each message that waits now, in its order, and leave it as it is if that returns None.

        Take the others from the workers' reach, at most 500 at a time, pass `move` the envelopes that `choose` gave
        for them, and delete them once that returns. If it raises, or the process is killed, they must come back.
        """


class Translating(Protocol):
    adopts: bool
    """Whether jobs take the messages of the tasks that have their names."""

    def native_tasks(self) -> list[NativeTask]: ...

    def native_schedules(self) -> list[NativeSchedule]: ...


class Vetting(Protocol):
    def missing_rights(self, queues: Sequence[str]) -> list[str]:
        """Try what a worker needs of the broker, and give a sentence for each thing that it refuses."""


class Destroying(Protocol):
    def destroy(self) -> None:
        """Delete all that the broker holds under this adapter's prefix. `unijob probe` cleans up with it."""


_WITHOUT: dict[type, str] = {
    Consuming: "has no worker to start",
    Inspecting: "cannot count jobs from another process",
    Browsing: "cannot show waiting jobs without taking them",
    FailedSet: "has no failed set that another process can read",
    Migrating: "cannot hand over its waiting jobs",
    Translating: "has no registered tasks",
    Destroying: "cannot delete its jobs",
}


def implements(adapter: object, protocol: type) -> bool:
    """Tell whether an adapter has a protocol's methods.

    `isinstance` would miss those that an attached adapter passes on to the one that fits its host's settings.
    """
    return all(hasattr(adapter, method) for method in _methods_of(protocol))


@cache
def _methods_of(protocol: type) -> list[str]:
    return [name for name, member in vars(protocol).items() if callable(member) and not name.startswith("_")]


def require(adapter: Adapter, protocol: type[P]) -> P:
    """Give the adapter as that protocol, or raise an error that says what it cannot do."""
    if not implements(adapter, protocol):
        raise lacks(adapter, _WITHOUT.get(protocol, f"is not {protocol.__name__}"))
    return cast(P, adapter)


def lacks(adapter: Adapter, what: str) -> ConfigurationError:
    return ConfigurationError(
        f"{adapter.name} {what}. Name a backend with a broker in --url, configure(...) or UNIJOB_URL, "
        "such as huey+sqlite:///jobs.db."
    )


def queues(adapter: Adapter) -> list[str]:
    """The queues that the broker knows of."""
    return list(require(adapter, ListingQueues).queues()) if implements(adapter, ListingQueues) else []


def busy(adapter: Adapter, queues: Sequence[str]) -> bool:
    """Whether a job on these queues is due or running."""
    if implements(adapter, TellingIfBusy):
        return require(adapter, TellingIfBusy).busy(queues)
    return any(each.ready or each.running for each in require(adapter, Inspecting).counts(queues).values())


def offset(after: str) -> int:
    """A page's `after` as a number. It comes from a link, so it may be anything."""
    return int(after) if after.isascii() and after.isdecimal() and len(after) < 19 else 0


def verdict(adapter: Adapter, queues: Sequence[str]) -> Verdict:
    """Whether it is drained, when no count is above 0."""
    if implements(adapter, TellingIfDrained):
        return require(adapter, TellingIfDrained).verdict(queues)
    if any(None in astuple(each) for each in require(adapter, Inspecting).counts(queues).values()):
        return Verdict(None, "Its broker cannot count all jobs. Stop its workers, and rely on the other counts.")
    return Verdict(True)
