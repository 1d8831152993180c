"""Holding jobs for a connection's own transaction, which a session has joined."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

from sqlalchemy import Connection

from unijob._enqueue.commit import release
from unijob._enqueue.transactions import Pending
from unijob.contrib.sqlalchemy.compat import around_commit, listen_to
from unijob.contrib.sqlalchemy.outbox import without_blocking

Write = Callable[[Connection, Sequence[Pending]], None]


def hold_on(connection: Connection, job: Pending, write: Write) -> None:
    if not hasattr(connection, "unijob_jobs"):
        vars(connection)["unijob_jobs"] = _HeldJobs(connection, write)
    vars(connection)["unijob_jobs"].levels[-1].append(job)


class _HeldJobs:
    def __init__(self, connection: Connection, write: Write) -> None:
        self.levels: list[list[Pending]] = [[]]
        """There is a level for each savepoint made since the first job. An older savepoint is older than every job."""
        listen_to(connection, "savepoint", lambda *given: self.levels.append([]))
        listen_to(connection, "release_savepoint", lambda *given: self._keep(self._take(1)))
        listen_to(connection, "rollback_savepoint", lambda *given: self._drop(self._take(1)))
        listen_to(connection, "rollback", lambda *given: self._drop(self._take(len(self.levels))))
        around_commit(connection, lambda: write(connection, list(chain(*self.levels))), self._send)

    def _take(self, count: int) -> list[Pending]:
        jobs = [job for level in self.levels[-count:] for job in level]
        self.levels = self.levels[:-count] or [[]]
        return jobs

    def _keep(self, jobs: list[Pending]) -> None:
        self.levels[-1] += jobs

    def _drop(self, jobs: list[Pending]) -> None:
        for job in jobs:
            job.rolled_back()

    def _send(self) -> None:
        if jobs := self._take(len(self.levels)):
            without_blocking(partial(release, jobs))
