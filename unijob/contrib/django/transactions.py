"""Holding jobs until `atomic()` commits.

Django has no hook for a rollback, a callback that raises cancels those after it, and a robust one's error is
swallowed. So a job waits as an `on_commit` callback, which Django forgets at a rollback, savepoints included; and
the connection's way of running its callbacks is wrapped, to send the jobs after the host's whatever those do.
"""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from django.db import connections

from unijob._send import commit


def install() -> None:
    if _open_transactions not in commit.finders:
        commit.finders.append(_open_transactions)


class _Waiting:
    def __init__(self, pending: commit.Pending) -> None:
        self._pending = pending
        self._when_forgotten = weakref.finalize(self, pending.rolled_back)

    def take(self) -> list[commit.Pending]:
        return [self._pending] if self._when_forgotten.detach() else []

    def __call__(self) -> None:
        """TestCase.captureOnCommitCallbacks calls it."""
        commit.release(self.take())


def _open_transactions() -> Iterator[commit.Transaction]:
    for connection in connections.all(initialized_only=True):
        if _in_a_real_transaction(connection):
            yield partial(_hold, connection)


def _in_a_real_transaction(connection: Any) -> bool:
    """A TestCase's own never commits, and doesn't count."""
    return connection.in_atomic_block and not all(block._from_testcase for block in connection.atomic_blocks)


def _hold(connection: Any, pending: commit.Pending) -> None:
    if "run_and_clear_commit_hooks" not in vars(connection):
        connection.run_and_clear_commit_hooks = partial(
            _after_commit, connection, connection.run_and_clear_commit_hooks
        )
        connection.savepoint_commit = partial(_after_savepoint, connection, connection.savepoint_commit)
    connection.on_commit(_Waiting(pending))


def _take(connection: Any) -> list[commit.Pending]:
    return [
        job for _, callback, _ in connection.run_on_commit if isinstance(callback, _Waiting) for job in callback.take()
    ]


def _after_commit(connection: Any, run_the_hosts: Any) -> None:
    jobs = _take(connection)
    try:
        run_the_hosts()
    finally:
        commit.release(jobs)


def _after_savepoint(connection: Any, release: Any, savepoint: str) -> None:
    release(savepoint)
    if connection.atomic_blocks and not _in_a_real_transaction(connection):  # in a test, that was the commit
        commit.release(_take(connection))
