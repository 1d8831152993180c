"""Jobs that wait for a database transaction. The integrations in `unijob.contrib` say when one is open."""

from collections.abc import Awaitable, Callable, Iterable

from unijob._enqueue.routing import Routed, by_backend
from unijob._enqueue.sending import send
from unijob._hooks.events import emit
from unijob._serialization.envelope import Envelope
from unijob.errors import EnqueueError


class Pending:
    """It is sent when every transaction that was open at the call has committed."""

    def __init__(self, job: Routed, transactions: int) -> None:
        self.adapter, self.envelope = job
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

finders: list[Callable[[], Iterable[Transaction]]] = []

OnThread = Callable[[Callable[[], Envelope | None]], Awaitable[Envelope | None]]

thread_finders: list[Callable[[], Awaitable[OnThread | None]]] = []
"""For a coroutine whose open transaction belongs to another thread, each gives a way to enqueue there."""


def open_transactions() -> list[Transaction]:
    return [transaction for find in finders for transaction in find()]


def defer(job: Routed, transactions: list[Transaction]) -> None:
    pending = Pending(job, len(transactions))
    for transaction in transactions:
        transaction(pending)
    emit("deferred", pending.envelope)


def release(committed: Iterable[Pending]) -> None:
    """Send the jobs that this commit was the last for. All are tried, and then the first failure is raised."""
    ready = by_backend((pending.adapter, pending.envelope) for pending in committed if pending.committed())
    errors: list[BaseException] = []
    unsent: list[Envelope] = []
    for adapter, envelopes in ready.items():
        for start in range(0, len(envelopes), adapter.batch_size):
            batch = envelopes[start : start + adapter.batch_size]
            try:
                send(adapter, batch)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # inline, a job's own
                errors.append(error)
                unsent += batch if isinstance(error, EnqueueError) else []
    if unsent:
        cause = next(error for error in errors if isinstance(error, EnqueueError))
        failure = EnqueueError(
            f"The transaction is committed, but {len(unsent):,} of its jobs may not be sent. {cause}"
        )
        failure.unsent = failure.uncertain = tuple(unsent)
        raise failure from cause.__cause__
    if errors:
        raise errors[0]
