"""Jobs that wait for a database transaction. The integrations in `unijob.contrib` say when one is open."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from unijob._config.settings import settings
from unijob._enqueue.outbox import Label, Outbox, prefix
from unijob._enqueue.routing import Routed
from unijob._hooks.events import emit
from unijob._runtime import runtime
from unijob._serialization.envelope import new_id

log = logging.getLogger("unijob")


class Pending:
    """A job that is sent when every transaction that was open at its call has committed."""

    def __init__(self, job: Routed, transactions: int) -> None:
        self.job = job
        self.outbox: Outbox | None = None
        self.row = ""
        """The id of its row in that outbox."""
        self.written_at = 0.0
        self._transactions = transactions
        self._open = transactions
        self._dropped = False

    def needs_a_row(self) -> bool:
        """Only the last commit may write one: until then the job can still be dropped, and no relay must send it."""
        if self.outbox or self._dropped or self.job.adapter.in_process:
            return False
        return self._open == 1

    def committed(self) -> bool:
        """Note one commit, and return whether it was the last."""
        self._open -= 1
        if self._open or self._dropped:
            return False
        if self._transactions > 1 and not (self.outbox or self.job.adapter.in_process):
            _warn_of_no_row(self.job.envelope.job)
        return True

    def rolled_back(self) -> None:
        if not self._dropped:
            self._dropped = True
            emit("dropped", self.job.envelope)


@dataclass
class _Warned:
    jobs: set[str] = field(default_factory=set)


def _warn_of_no_row(job: str) -> None:
    warned = runtime[_Warned].jobs
    if job not in warned:
        warned.add(job)
        log.warning(
            "%s waited for several transactions, and the last to commit wrote it to no outbox, so a crash would have "
            "lost it. Commit them in turn, and end with one whose database has an outbox.",
            job,
        )


def rows_for(jobs: Iterable[Pending], outbox: Outbox) -> list[dict[str, str]]:
    """The parameters of `outbox.INSERT`, for the caller to execute in their transaction just before its commit."""
    rows = []
    labels: dict[tuple[str, str], str] = {}
    for each in jobs:
        if not each.needs_a_row():
            continue
        each.outbox, each.row, each.written_at = outbox, new_id(), time.monotonic()
        kind = each.job.backend, each.job.envelope.job
        if kind not in labels:
            labels[kind] = str(Label.of(each.job))
        envelope = settings().keys.seal(each.job.envelope).dumps()
        rows.append({"id": each.row, "prefix": prefix(), "backend": labels[kind], "envelope": envelope})
    return rows


Transaction = Callable[[Pending], None]
"""Takes a job, and later calls `release` with it, or its `rolled_back`."""


@dataclass
class Finders:
    transactions: list[Callable[[], Iterable[Transaction]]] = field(default_factory=list)


def open_transactions() -> list[Transaction]:
    finders = runtime[Finders].transactions
    if not finders:
        return []
    return [transaction for find in finders for transaction in find()]


def defer(job: Routed, transactions: list[Transaction]) -> None:
    pending = Pending(job, len(transactions))
    for transaction in transactions:
        transaction(pending)
    emit("deferred", job.envelope)
