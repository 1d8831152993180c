"""Holding jobs until `atomic()` commits.

Django has no hook for a rollback, a callback that raises cancels those after it, and a robust one's error is
swallowed. So a job waits as an `on_commit` callback, which Django forgets at a rollback, savepoints included; and
the connection's way of running its callbacks is wrapped, to send the jobs after the host's whatever those do.
Django's callbacks miss a `commit()` or a `savepoint_rollback()` made by hand, so those are wrapped as well.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from django.db import connections

from unijob._enqueue import transactions
from unijob._enqueue.commit import release, send_committed
from unijob._enqueue.transactions import Pending
from unijob._runtime import runtime
from unijob.contrib.django import outbox
from unijob.contrib.django.compat import in_a_real_transaction, waiting_thread
from unijob.contrib.django.threads import connections_of

_ticks = itertools.count()


def install() -> None:
    if _open_transactions not in runtime[transactions.Finders].transactions:
        runtime[transactions.Finders].transactions.append(_open_transactions)


class _JobCallback:
    """A job among a connection's `on_commit` callbacks. When Django forgets it, the job is dropped."""

    def __init__(self, pending: Pending) -> None:
        self.since = next(_ticks)
        self.pending = pending
        self._when_forgotten = weakref.finalize(self, pending.rolled_back)

    def take(self) -> list[Pending]:
        return [self.pending] if self._when_forgotten.detach() else []

    def __call__(self) -> None:
        """Only `TestCase.captureOnCommitCallbacks` calls it."""
        release(self.take())


def _open_transactions() -> Iterator[transactions.Transaction]:
    """Under `async_to_sync`, the async ORM works on the caller's thread, in its transaction."""
    callers = connections_of(waiting_thread())
    for connection in dict.fromkeys([*connections.all(initialized_only=True), *callers]):
        if in_a_real_transaction(connection):
            yield partial(_hold, connection)


def _hold(connection: Any, pending: Pending) -> None:
    if "run_and_clear_commit_hooks" not in vars(connection):
        watch = _Watch(connection)
        for name in ("run_and_clear_commit_hooks", "commit", "savepoint", "savepoint_commit", "savepoint_rollback"):
            setattr(connection, name, partial(getattr(watch, name), getattr(connection, name)))
    connection.on_commit(_JobCallback(pending))


class _Watch:
    """Each method stands around the connection's own of that name."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._savepoints: dict[str, int] = {}  # when each was made; one that is not here is older than every job

    def run_and_clear_commit_hooks(self, run_the_hosts: Callable[[], None]) -> None:
        # A callback may commit another transaction, which then has to know that it is the last.
        jobs = [job for job in self._take() if job.committed()]
        try:
            run_the_hosts()
        finally:
            send_committed(jobs)

    def commit(self, own: Callable[[], None]) -> None:
        waiting = [entry[1].pending for entry in self._connection.run_on_commit if isinstance(entry[1], _JobCallback)]
        outbox.write(self._connection, waiting)
        own()
        if not self._connection.commit_on_exit:  # autocommit is off, and the callbacks wait until it is back on
            release(self._take())

    def savepoint(self, own: Callable[[], str]) -> str:
        if not self._connection.run_on_commit:
            self._savepoints.clear()
        name = own()
        self._savepoints[name] = next(_ticks)
        return name

    def savepoint_commit(self, own: Callable[[str], None], sid: str) -> None:
        own(sid)
        # In a test, that was the commit.
        if self._connection.atomic_blocks and not in_a_real_transaction(self._connection):
            release(self._take())

    def savepoint_rollback(self, own: Callable[[str], None], sid: str | None) -> None:
        if sid is None:  # the database has no savepoints
            return
        own(sid)
        for job in self._take(after=self._savepoints.get(sid, -1)):
            job.rolled_back()

    def _take(self, after: int = -1) -> list[Pending]:
        jobs, kept = [], []
        for entry in self._connection.run_on_commit:
            callback = entry[1]
            if isinstance(callback, _JobCallback) and callback.since > after:
                jobs += callback.take()
            else:
                kept.append(entry)
        self._connection.run_on_commit = kept
        return jobs
