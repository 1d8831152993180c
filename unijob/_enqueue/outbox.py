"""The table `unijob_outbox`, in which a job that waits for a commit is also a row of that transaction.

A row is inserted just before the commit, and deleted once its job is sent. `due` is empty until a relay first sees the
row: counted from the insert, every row of a long transaction would seem abandoned. `owner` is whoever has claimed it.
"""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unijob._config.settings import settings
from unijob._runtime import runtime
from unijob._timings import timings

TABLE = "unijob_outbox"
BATCH = 200

Statement = tuple[str, dict[str, Any]]
"""SQL with `:name` for its parameters, and `{table}`."""

INSERT = "insert into {table} (id, prefix, backend, envelope) values (:id, :prefix, :backend, :envelope)"
# One that is due too far ahead was marked by a wrong clock.
_DUE = "prefix = :prefix and backend = :backend and (due <= :now or due > :latest)"


class Row(NamedTuple):
    id: str
    envelope: str


class Outbox(ABC):
    """One database's. Every method may raise `StoreError`."""

    @abstractmethod
    def run(self, *statements: Statement) -> list[Any]:
        """Execute and commit them, outside any transaction of the user's. Returns the last one's rows."""

    def close(self) -> None:
        """Close the connection of this thread, which is about to end."""

    def counts(self) -> dict[str, int]:
        """This application's rows, by backend."""
        return dict(
            self.run(("select backend, count(*) from {table} where prefix = :prefix group by backend", _ours()))
        )

    def mark_seen(self) -> None:
        """Leave new rows to their own process for a lease's length."""
        self.run(("update {table} set due = :until where prefix = :prefix and due is null", _ours()))

    def claim_due(self, backend: str) -> list[Row]:
        due = self.run((f"select id from {{table}} where {_DUE} order by id limit {BATCH}", _ours(backend=backend)))
        return self._claim([id for (id,) in due], _DUE, backend=backend) if due else []

    def claim_own(self, ids: Sequence[str]) -> list[Row]:
        """For the process that committed them, once it is so late that a relay may have come first."""
        return self._claim(ids, "owner is null")

    def unclaim(self, ids: Sequence[str]) -> None:
        listed, values = _listed(ids)
        self.run((f"update {{table}} set due = :now where {listed}", _ours(**values)))

    def delete(self, ids: Sequence[str]) -> None:
        listed, values = _listed(ids)
        self.run((f"delete from {{table}} where {listed}", values))

    def _claim(self, ids: Sequence[str], condition: str, **more: str) -> list[Row]:
        listed, values = _listed(ids)
        given = _ours(owner=os.urandom(8).hex(), **values, **more)
        claimed = self.run(
            (f"update {{table}} set owner = :owner, due = :until where {listed} and {condition}", given),
            (f"select id, envelope from {{table}} where {listed} and owner = :owner order by id", given),
        )
        return [Row(*row) for row in claimed]


@dataclass
class Outboxes:
    finders: dict[str, Callable[[], Sequence[Outbox]]] = field(default_factory=dict)
    """By integration. They are asked each time, since its settings may change."""


def outboxes() -> list[Outbox]:
    return [outbox for find in list(runtime[Outboxes].finders.values()) for outbox in find()]


def prefix() -> str:
    return settings().queue_prefix or ""


def _ours(**more: object) -> dict[str, Any]:
    now = time.time()
    return {"prefix": prefix(), "now": now, "until": now + timings.lease, "latest": now + 3 * timings.lease, **more}


def _listed(ids: Sequence[str]) -> tuple[str, dict[str, str]]:
    values = {f"id{n}": id for n, id in enumerate(ids)}
    return f"id in ({', '.join(f':{name}' for name in values)})", values
