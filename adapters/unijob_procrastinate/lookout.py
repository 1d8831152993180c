"""Telling an idle worker that a job is ready."""

import threading
from collections.abc import Sequence
from datetime import UTC, datetime

import psycopg
from psycopg import sql

from unijob_procrastinate.connections import Connection
from unijob_procrastinate.database import Database
from unijob_procrastinate.mapping import CHANNEL_START, DELAYED

LOOK_EVERY = 0.25
_LISTEN_FOR = 0.5

# The worker's clock decides what is due, as it does in the core, which would send an early job back.
_PROMOTE_AND_LOOK = f"select where unijob.unijob_promote_and_look_v1(%(names)s::text[], %(now)s, {DELAYED})"


class Lookout:
    """It hears of new jobs by Procrastinate's notifications, and looks for the others, such as those that fall due."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.job_may_be_ready = threading.Event()

    def look(self, stored_names: Sequence[str]) -> None:
        """Give the delayed jobs that are due their real priority, and see whether any job is ready."""
        if self._database.write(_PROMOTE_AND_LOOK, {"names": list(stored_names), "now": datetime.now(UTC)}):
            self.job_may_be_ready.set()

    def listen(self, stored_names: Sequence[str], stopping: threading.Event) -> None:
        address = self._database.address
        with address.url.translating(psycopg.Error), Connection.to(address) as db:
            if not _is_pooled(db):
                channels = [sql.Identifier(CHANNEL_START + name) for name in stored_names]
                db.execute(sql.SQL(";").join(sql.SQL("listen {}").format(channel) for channel in channels))
                while not stopping.is_set():
                    for _ in db.notifies(timeout=_LISTEN_FOR):
                        self.job_may_be_ready.set()
        stopping.wait()


def _is_pooled(db: Connection) -> bool:
    """A pooler such as PgBouncer would pass our notifications to its other clients. It makes up its own process ids."""
    return db.execute("select pg_backend_pid()").fetchone() != (db.info.backend_pid,)
