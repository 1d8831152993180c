"""Jobs that wait for a database transaction. The integrations in `unijob.contrib` say when one is open."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from unijob._config.settings import settings
from unijob._enqueue.outbox import Outbox, prefix
from unijob._enqueue.routing import Routed
from unijob._hooks.events import emit
from unijob._runtime import runtime
from unijob._serialization.envelope import new_id


class Pending:
    """It is sent when every transaction that was open at the call has committed."""

    def __init__(self, job: Routed, transactions: int) -> None:
        self.job = job
        self.outbox: Outbox | None = None
        self.row = ""
        """Its id there."""
        self.written_at = 0.0
        adapter = job.adapter
        # Two databases cannot commit as one.
        self._gets_a_row = transactions == 1 and not (adapter.in_process or adapter.shares_callers_state)
        self._open = transactions
        self._dropped = False

    def committed(self) -> bool:
        """Note one commit, and return whether it was the last."""
        self._open -= 1
        return not self._open and not self._dropped

    def rolled_back(self) -> None:
        if not self._dropped:
            self._dropped = True
            emit("dropped", self.job.envelope)


def rows_for(jobs: Iterable[Pending], outbox: Outbox) -> list[dict[str, str]]:
    """The parameters of `outbox.INSERT`, for the caller to execute in their transaction just before its commit."""
    rows = []
    for each in jobs:
        if each._gets_a_row and not (each.outbox or each._dropped):
            each.outbox, each.row, each.written_at = outbox, new_id(), time.monotonic()
            envelope = settings().keys.seal(each.job.envelope).dumps()
            rows.append({"id": each.row, "prefix": prefix(), "backend": each.job.backend, "envelope": envelope})
    return rows


Transaction = Callable[[Pending], None]
"""Takes a job, and later calls `release` with it, or its `rolled_back`."""


@dataclass
class Finders:
    transactions: list[Callable[[], Iterable[Transaction]]] = field(default_factory=list)


def open_transactions() -> list[Transaction]:
    finders = runtime[Finders].transactions
    return [transaction for find in finders for transaction in find()] if finders else []


def defer(job: Routed, transactions: list[Transaction]) -> None:
    pending = Pending(job, len(transactions))
    for transaction in transactions:
        transaction(pending)
    emit("deferred", job.envelope)
