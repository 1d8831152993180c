"""`procrastinate+postgresql://`: an example of an adapter that uses only `unijob.adapter`.

It opens a connection for each request, which is slow, but safe from threads and after a fork.
"""

import asyncio
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import procrastinate
import psycopg
from procrastinate.jobs import Job
from procrastinate.schema import SchemaManager

from unijob.adapter import Adapter, BackendURL, Capabilities, Counts, Envelope, Parked, Worker
from unijob_procrastinate.worker import serve

_COUNTS = """select
    count(*) filter (where status = 'todo' and coalesce(scheduled_at <= now(), true)),
    count(*) filter (where status = 'todo' and scheduled_at > now()),
    count(*) filter (where status = 'doing'),
    (select count(*) from unijob_failed where queue_name = %(queue)s)
from procrastinate_jobs where queue_name = %(queue)s"""


class ProcrastinateAdapter(Adapter):
    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        self.name = str(url)
        self._url = url
        self._conninfo = f"{url.broker}://{url.location}"
        self._namespace = f"unijob.{prefix or ''}:"
        self._manager = procrastinate.App(connector=procrastinate.SyncPsycopgConnector()).job_manager
        self._has_tables = False

    def capabilities(self, queue: str) -> Capabilities:
        return Capabilities()

    def send(self, envelopes: Sequence[Envelope]) -> None:
        jobs = [
            Job(
                queue=self._namespace + envelope.queue,
                task_name="unijob.run",
                task_kwargs={"job": envelope.job, "id": envelope.id, "envelope": envelope.dumps()},
                priority=9 - envelope.priority,  # Procrastinate runs the largest first
                scheduled_at=envelope.run_at,
                lock=None,
                queueing_lock=None,
            )
            for envelope in envelopes
        ]
        with self._database() as db:
            self._manager.batch_defer_jobs(jobs, connection=db)

    def park(self, parked: Parked) -> None:
        with self._database() as db:
            row = (self._namespace + parked.queue, parked.dumps())
            db.execute("insert into unijob_failed (queue_name, record) values (%s, %s)", row)

    def work(self, worker: Worker) -> None:
        asyncio.run(serve(self._conninfo, self._namespace, worker))

    def queues(self) -> list[str]:
        with self._database() as db:
            names = db.execute("select queue_name from procrastinate_jobs union select queue_name from unijob_failed")
            return [name.removeprefix(self._namespace) for (name,) in names if name.startswith(self._namespace)]

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        with self._database() as db:
            return {q: Counts(*db.execute(_COUNTS, {"queue": self._namespace + q}).fetchone()) for q in queues}

    def sweep_parked(self, visit: Callable[[Parked], bool]) -> None:
        with self._database() as db:
            query = "select id, queue_name, record from unijob_failed where starts_with(queue_name, %s) order by id"
            rows = db.execute(query, [self._namespace]).fetchall()
        for id, name, record in rows:
            if visit(Parked.loads(record, name.removeprefix(self._namespace))):
                with self._database() as db:
                    db.execute("delete from unijob_failed where id = %s", [id])

    def destroy(self) -> None:
        with self._database() as db:
            db.execute("delete from procrastinate_jobs where starts_with(queue_name, %s)", [self._namespace])
            db.execute("delete from unijob_failed where starts_with(queue_name, %s)", [self._namespace])

    @contextmanager
    def _database(self) -> Iterator[Any]:
        """A transaction that gives up in time, also on a server that is frozen."""
        with self._url.translating(psycopg.Error, procrastinate.exceptions.ConnectorException):
            db = psycopg.connect(self._conninfo, connect_timeout=3)
            with socket.socket(fileno=os.dup(db.fileno())) as line, _hanging_up(line, 6), db:
                if not self._has_tables:
                    _create_tables(db)
                    self._has_tables = True
                yield db


@contextmanager
def _hanging_up(line: socket.socket, seconds: float) -> Iterator[None]:
    def hang_up() -> None:
        with suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(seconds, hang_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _create_tables(db: Any) -> None:
    db.execute("select pg_advisory_xact_lock(hashtext('unijob'))")
    if db.execute("select to_regclass('procrastinate_jobs')").fetchone()[0] is None:
        db.execute(SchemaManager.get_schema())
    db.execute("create table if not exists unijob_failed (id bigserial primary key, queue_name text, record bytea)")
    db.commit()
