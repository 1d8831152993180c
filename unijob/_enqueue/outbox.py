"""The table `unijob_outbox`, in which a job that waits for a commit is also a row of that transaction.

A row is inserted just before the commit, and deleted once its job is sent. `due` is empty until a relay first sees the
row: counted from the insert, every row of a long transaction would seem abandoned. `owner` is whoever has claimed it,
and `backend` holds its `Label`.
"""

import os
import time
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.routing import Routed
from unijob._runtime import runtime
from unijob._timings import timings

TABLE = "unijob_outbox"
BATCH = 200

Statement = tuple[str, dict[str, Any]]
"""SQL with `:name` for its parameters, and `{table}`."""

INSERT = "insert into {table} (id, prefix, backend, envelope) values (:id, :prefix, :backend, :envelope)"

_LONGEST_LABEL = 200
_BUILT_IN = "unijob."


class Label(str):
    """What a row says of whose it is, since services with their own brokers may share a database.

    It reads `BACKEND BROKER JOB`, where BROKER is a hash of the broker's address. A row belongs to the applications
    that declare its job. The address only says which of those goes first, since it may change while the row waits.
    Every application has unijob's own jobs, so their label ends with one of the writer's jobs too.

    The label of a row from 0.3.0 is the backend's name alone, and any relay sends that row. A relay of that release
    takes a whole label for a backend that was removed, and sends the job by its route.
    """

    @staticmethod
    def of(job: Routed) -> "Label":
        words = [job.backend, _address_hash(job.adapter), job.envelope.job]
        if job.envelope.job.startswith(_BUILT_IN):
            words += [each.name for each in registry.users_jobs()[:1]]
        while len(words) > 1 and len(" ".join(words)) > _LONGEST_LABEL:
            words.pop()
        return Label(" ".join(words))

    @property
    def backend(self) -> str:
        return self.partition(" ")[0]

    @property
    def jobs(self) -> list[str]:
        return self.split(" ")[2:]

    def is_ours(self) -> bool:
        """Whether this application sends the row as soon as it is due."""
        words = self.split(" ")
        if len(words) == 1:
            return True
        addresses = (_address_hash(settings().named(name)) for name in settings().names)
        return words[1] in addresses and _declared(self.jobs[:1])

    def may_be_ours(self) -> bool:
        """Whether this application sends the row in the end. It may have been written for a broker that has moved."""
        return self.is_ours() or _declared(self.jobs)


def _address_hash(adapter: Adapter) -> str:
    return f"{zlib.crc32(adapter.full_name().encode(errors='replace')):08x}"


def _declared(jobs: list[str]) -> bool:
    return all(job.startswith(_BUILT_IN) or registry.find(job) for job in jobs)


def wait_for_another_service() -> float:
    """For how many seconds a due row is left to a relay that has the broker which the row was written for."""
    return 4 * timings.lease


class OutboxRow(NamedTuple):
    id: str
    envelope: str


class Outbox(ABC):
    """The outbox of one database. Every method may raise `StoreError`."""

    @abstractmethod
    def run(self, *statements: Statement) -> list[Any]:
        """Execute and commit them, outside any transaction of the user's. Returns the last one's rows."""

    def close(self) -> None:
        """Close the connection of this thread, which has done its work."""

    def counts(self) -> dict[Label, int]:
        """Count the rows under this application's prefix."""
        query = "select backend, count(*) from {table} where prefix = :prefix group by backend"
        return {Label(label): count for label, count in self.run((query, _parameters()))}

    def untaken(self) -> Counter[str]:
        """Count by job the rows that this application never sends, and that no other has claimed for a while."""
        long_ago = time.time() - wait_for_another_service() - timings.lease
        query = (
            "select prefix, backend, count(*) from {table} "
            "where due < :long_ago or (due is null and id < :id_of_long_ago) group by prefix, backend"
        )
        given = {"long_ago": long_ago, "id_of_long_ago": f"{int(long_ago * 1e9):016x}"}  # an id starts with its time
        found = Counter[str]()
        for its_prefix, text, count in self.run((query, given)):
            label = Label(text)
            job = label.jobs[0] if label.jobs else "a job"
            if its_prefix != prefix():
                found[f"{job} (queue_prefix {its_prefix or None!r})"] += count
            elif not label.may_be_ours():
                found[job] += count
        return found

    def mark_seen(self) -> None:
        """Leave new rows to their own process for a lease. One that is due too far ahead has met a wrong clock."""
        update = "update {table} set due = :until where prefix = :prefix and (due is null or due > :latest)"
        self.run((update, _parameters(latest=time.time() + 3 * timings.lease)))

    def keep(self, labels: Sequence[Label]) -> None:
        """Keep other services from these rows for as long as a backlog or an outage makes them wait."""
        listed, values = _listed("backend", labels)
        now = time.time()
        given = _parameters(lately=now - timings.lease, earlier=now - 2 * timings.lease, **values)
        self.run((f"update {{table}} set due = :lately where prefix = :prefix and {listed} and due < :earlier", given))

    def claim_due(self, labels: Sequence[Label], overdue_by: float = 0) -> list[OutboxRow]:
        """Claim those that have been due for longest, so that rows which keep failing hold up no others."""
        listed, values = _listed("backend", labels)
        due_by = time.time() - overdue_by
        due = f"prefix = :prefix and {listed} and due <= :due_by"
        query = f"select id from {{table}} where {due} order by due, id limit {BATCH}"
        ids = [id for (id,) in self.run((query, _parameters(due_by=due_by, **values)))]
        return self._claim(ids, "due <= :due_by", due_by=due_by) if ids else []

    def claim_own(self, ids: Sequence[str]) -> list[OutboxRow]:
        """Claim rows for the process that committed them, once it is so late that a relay may have come first."""
        return self._claim(ids, "owner is null")

    def delete(self, ids: Sequence[str]) -> None:
        if ids:
            listed, values = _listed("id", ids)
            self.run((f"delete from {{table}} where {listed}", values))

    def _claim(self, ids: Sequence[str], condition: str, **more: object) -> list[OutboxRow]:
        listed, values = _listed("id", ids)
        given = _parameters(owner=os.urandom(8).hex(), **values, **more)
        claimed = self.run(
            (f"update {{table}} set owner = :owner, due = :until where {listed} and {condition}", given),
            (f"select id, envelope from {{table}} where {listed} and owner = :owner order by id", given),
        )
        return [OutboxRow(*row) for row in claimed]


@dataclass
class Outboxes:
    finders: dict[str, Callable[[], Sequence[Outbox]]] = field(default_factory=dict)
    """By integration. They are asked each time, since its settings may change."""


def outboxes() -> list[Outbox]:
    return [outbox for find in list(runtime[Outboxes].finders.values()) for outbox in find()]


def prefix() -> str:
    return settings().queue_prefix or ""


def _parameters(**more: object) -> dict[str, Any]:
    return {"prefix": prefix(), "until": time.time() + timings.lease, **more}


def _listed(column: str, items: Sequence[str]) -> tuple[str, dict[str, str]]:
    """Make the condition that the column has one of these values, and its parameters."""
    values = {f"{column}{n}": str(item) for n, item in enumerate(items)}
    placeholders = ", ".join(f":{name}" for name in values)
    return f"{column} in ({placeholders})", values
