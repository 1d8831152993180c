"""Jobs that wait for a database transaction. The integrations in `unijob.contrib` say when one is open."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from unijob._enqueue.routing import Routed
from unijob._hooks.events import emit
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope


class Pending:
    """It is sent when every transaction that was open at the call has committed."""

    def __init__(self, job: Routed, transactions: int) -> None:
        self.adapter, self.envelope = job.adapter, job.envelope
        self._open = transactions
        self._dropped = False

    def committed(self) -> bool:
        """Note one commit, and return whether it was the last."""
        self._open -= 1
        return not self._open and not self._dropped

    def rolled_back(self) -> None:
        if not self._dropped:
            self._dropped = True
            emit("dropped", self.envelope)


Transaction = Callable[[Pending], None]
"""Takes a job, and later calls `release` with it, or its `rolled_back`."""

OnThread = Callable[[Callable[[], Envelope | None]], Awaitable[Envelope | None]]


@dataclass
class Finders:
    transactions: list[Callable[[], Iterable[Transaction]]] = field(default_factory=list)
    threads: list[Callable[[], Awaitable[OnThread | None]]] = field(default_factory=list)
    """For a coroutine whose open transaction belongs to another thread, each gives a way to enqueue there."""


def open_transactions() -> list[Transaction]:
    finders = runtime[Finders].transactions
    return [transaction for find in finders for transaction in find()] if finders else []


def defer(job: Routed, transactions: list[Transaction]) -> None:
    pending = Pending(job, len(transactions))
    for transaction in transactions:
        transaction(pending)
    emit("deferred", pending.envelope)
