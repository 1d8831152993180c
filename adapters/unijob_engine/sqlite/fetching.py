"""Acknowledging a message and leasing the next, which a worker on SQLite does for every job."""

import sqlite3
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from unijob._leases import digest
from unijob_engine.consumer import Delivery
from unijob_engine.sqlite import task_table
from unijob_engine.sqlite.file import SqliteFile
from unijob_engine.sqlite.leases import SqliteLeases

FEW_QUEUES = 4
"""Up to so many are asked one by one. Beyond that, it is quicker to ask first which have any rows."""

# Mostly no job has crashed, and asking that here saves a query for each job.
_FIRST = """select id, priority, cast(data as blob), exists(select 1 from unijob_crashes)
    from task where queue = ? order by priority desc, id limit 1"""
_Task = tuple[int, float, bytes, int]
_QUEUES_WITH_TASKS = task_table.queues_in("task")


@dataclass(slots=True)
class _Exchange:
    """One thread's finished delivery, and what it gets in return."""

    done: Delivery | None
    queues: Sequence[str]
    fetched: Delivery | None = None
    error: BaseException | None = None
    committed: bool = False


class Fetcher:
    """The commit is most of the work, so the threads that come at the same time share one transaction."""

    def __init__(self, file: SqliteFile, leases: SqliteLeases, namespace: str) -> None:
        self._file = file
        self._leases = leases
        self._prefix = f"{namespace}:"
        self._waiting: deque[_Exchange] = deque()
        self._committing = threading.Lock()

    def ack_and_fetch(self, done: Delivery | None, queues: Sequence[str]) -> Delivery | None:
        if not done:
            with self._file.reading() as db:  # an idle worker takes no write lock
                if not self._first(db, queues):
                    return None
        exchange = _Exchange(done, queues)
        self._waiting.append(exchange)
        with self._committing:
            if not (exchange.committed or exchange.error):
                self._commit_all_that_wait()
        if exchange.error:
            raise exchange.error
        return exchange.fetched

    def _commit_all_that_wait(self) -> None:
        batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
        try:
            # A power cut may undo this, and the job then runs again. What it sent was synced, with all before it.
            with self._file.writing(synced=False) as db:
                for exchange in batch:
                    exchange.fetched = self._exchange(db, exchange.done, exchange.queues)
        except BaseException as error:
            for exchange in batch:
                exchange.error = error
        else:
            for exchange in batch:
                exchange.committed = True

    def _exchange(self, db: sqlite3.Connection, done: Delivery | None, queues: Sequence[str]) -> Delivery | None:
        if done and done.crashes:
            self._leases.forget_crashes(db, digest(done.item))
        found = self._first(db, queues)
        if not found:
            if done:
                self._leases.ack(db, done.token)
            return None
        queue, (id, hueys_priority, item, any_crashes) = found
        token = self._leases.take(db, self._prefix + queue, (id, hueys_priority, item), done.token if done else None)
        crashes = self._leases.crashes(db, item) if any_crashes else 0
        return Delivery(queue, 9 - int(hueys_priority), token, item, crashes)

    def _first(self, db: sqlite3.Connection, queues: Sequence[str]) -> tuple[str, _Task] | None:
        """The first of these queues that has a task, and its most urgent one."""
        for queue in queues[:FEW_QUEUES]:
            if task := db.execute(_FIRST, (self._prefix + queue,)).fetchone():
                return queue, task
        if len(queues) > FEW_QUEUES:
            names = [name for (name,) in db.execute(_QUEUES_WITH_TASKS) if name.startswith(self._prefix)]
            with_tasks = {name.removeprefix(self._prefix) for name in names}
            if first := next(filter(with_tasks.__contains__, queues), None):
                return first, db.execute(_FIRST, (self._prefix + first,)).fetchone()
        return None
