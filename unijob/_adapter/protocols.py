"""What an adapter may do besides sending. It has a protocol when it has that protocol's method."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any, Protocol, TypeGuard, TypeVar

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
    """It may also have `queues`, `busy` and `verdict`, like the functions below, and `prefixes`."""

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]: ...


class Browsing(Protocol):
    """It reads waiting messages without taking them."""

    def browse(self, queue: str, *, delayed: bool) -> Iterator[Waiting]:
        """The ready ones or the delayed ones, in the order in which they would run. It reads as far as it is asked."""

    def heads(self, queue: str) -> Iterable[Waiting]:
        """A few messages, among which is the ready one that has waited longest."""


class FailedSet(Protocol):
    """It may also have `find_parked(id, visit)`, for the records of one job, and one like `parked_page` below."""

    def sweep_parked(self, visit: Visit) -> None:
        """Call `visit` with each record that is in the failed set now, and remove it if that returns True."""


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


_METHODS: dict[type, tuple[str, str]] = {
    Consuming: ("work", "has no worker to start"),
    Inspecting: ("counts", "cannot count jobs from another process"),
    Browsing: ("browse", "cannot show waiting jobs without taking them"),
    FailedSet: ("sweep_parked", "has no failed set that another process can read"),
    Migrating: ("sweep_waiting", "cannot hand over its waiting jobs"),
    Translating: ("native_tasks", "has no registered tasks"),
    Vetting: ("missing_rights", "cannot try a worker's rights"),
    Destroying: ("destroy", "cannot delete its jobs"),
}


def supports(adapter: Adapter, protocol: type[P]) -> TypeGuard[P]:
    return adapter.has(_METHODS[protocol][0])


def require(adapter: Adapter, protocol: type[P]) -> P:
    if supports(adapter, protocol):
        return adapter
    raise lacks(adapter, _METHODS[protocol][1])


def lacks(adapter: Adapter, what: str) -> ConfigurationError:
    return ConfigurationError(
        f"{adapter.name} {what}. Name a backend with a broker in --url, configure(...) or UNIJOB_URL, "
        "such as huey+sqlite:///jobs.db."
    )


def queues(adapter: Adapter) -> list[str]:
    """The queues that the broker knows of."""
    return list(adapter.queues()) if hasattr(adapter, "queues") else []


def busy(adapter: Adapter, queues: Sequence[str]) -> bool:
    """Whether a job on these queues is due or running."""
    if hasattr(adapter, "busy"):
        return bool(adapter.busy(queues))
    return any(each.ready or each.running for each in require(adapter, Inspecting).counts(queues).values())


class _PageIsFull(Exception):
    pass


def parked_page(adapter: Adapter, after: str, most: int) -> tuple[list[Parked], str]:
    """About so many records, in any order, and the `after` for the next page. That is empty for the first and last."""
    if hasattr(adapter, "parked_page"):
        return adapter.parked_page(after, most)  # type: ignore[no-any-return]
    found: list[Parked] = []
    skip, seen = offset(after), 0

    def note(parked: Parked) -> bool:
        nonlocal seen
        if len(found) == most:
            raise _PageIsFull
        if (seen := seen + 1) > skip:
            found.append(parked)
        return False

    try:
        require(adapter, FailedSet).sweep_parked(note)
    except _PageIsFull:
        return found, str(seen)
    return found, ""


def offset(after: str) -> int:
    """A page's `after` as a number. It comes from a link, so it may be anything."""
    return int(after) if after.isascii() and after.isdecimal() and len(after) < 19 else 0


def verdict(adapter: Adapter, queues: Sequence[str]) -> Verdict:
    """Whether it is drained, when no count is above 0."""
    if hasattr(adapter, "verdict"):
        return Verdict(*astuple(adapter.verdict(queues)))
    if any(None in astuple(each) for each in require(adapter, Inspecting).counts(queues).values()):
        return Verdict(None, "Its broker cannot count all jobs. Stop its workers, and rely on the other counts.")
    return Verdict(True)
