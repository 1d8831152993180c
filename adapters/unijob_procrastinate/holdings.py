"""The jobs that one worker has taken, and the heartbeat that keeps them its own.

In Procrastinate's table, a running job is a row with the status `doing` and its worker's id. Here, `attempts` counts
only the runs that began and never ended. The core counts retries, which are new rows.
"""

import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from unijob.errors import BrokerError
from unijob_procrastinate.database import Database

log = logging.getLogger("unijob")

HEARTBEAT_EVERY = 2
_SILENT_AFTER = 10
# An outage silences all workers at once. The living ones have this long to be heard again once it is over.
_GRACE = 6

_IS_OURS = "status = 'doing' and worker_id = %(worker)s"
_FINISH = f"delete from unijob.procrastinate_jobs where id = any(%(ids)s::bigint[]) and {_IS_OURS}"
_FINISH_AND_FETCH = """
    select id, queue_name, coalesce(args->>'envelope', args::text), attempts
    from unijob.unijob_finish_and_fetch_v1(%(worker)s, %(finished)s, %(names)s::text[])
"""
_GIVE_BACK = f"""
    update unijob.procrastinate_jobs set status = 'todo', worker_id = null
    where id = any(%(ids)s::bigint[]) and {_IS_OURS}
"""
_BEAT = f"""
    with beat as (
        insert into unijob.procrastinate_workers (id) overriding system value values (%(worker)s)
        on conflict (id) do update set last_heartbeat = now()
    )
    select id from unijob.procrastinate_jobs where {_IS_OURS}
"""
_IS_STALLED = f"""
    status = 'doing' and queue_name = any(%(names)s::varchar[]) and worker_id in (
        select id from unijob.procrastinate_workers
        where abs(extract(epoch from now() - last_heartbeat)) > {_SILENT_AFTER}
    )
"""
_STALLED = f"select id from unijob.procrastinate_jobs where {_IS_STALLED}"
_RECOVER = f"""
    update unijob.procrastinate_jobs set status = 'todo', worker_id = null, attempts = attempts + 1
    where id = any(%(ids)s::bigint[]) and {_IS_STALLED} returning id
"""
# A worker's row stays for as long as it has a job, since that job would have no heartbeat to be judged by.
_LEAVE = """
    delete from unijob.procrastinate_workers as worker
    where (id = %(worker)s or last_heartbeat < now() - interval '1 hour')
        and not exists (select from unijob.procrastinate_jobs where status = 'doing' and worker_id = worker.id)
"""


@dataclass(eq=False)
class TakenJob:
    row_id: int
    stored_name: str
    payload: str = field(repr=False)
    crashes: int


class Holdings:
    def __init__(self, database: Database, stored_names: Sequence[str]) -> None:
        self._database = database
        # With a connection of its own, the heartbeat never waits behind the slots.
        self._for_heartbeats = Database(database.address, connections=1)
        self._stored_names = list(stored_names)
        # An id from the table's sequence could be given out again by a database that comes back from a backup.
        self._worker_id = secrets.randbits(62)
        self._is_registered = False
        self._held: set[TakenJob] = set()
        self._unacknowledged: set[TakenJob] = set()
        self._strays: set[int] = set()
        self._stalled_since: dict[int, float] = {}

    def fetch(self, stored_names: Sequence[str], finished: TakenJob | None = None) -> TakenJob | None:
        """Take a job from the first of these queues that has one, and delete a finished one in the same step."""
        finished_id = finished.row_id if finished else None
        values = {"worker": self._worker_id, "finished": finished_id, "names": list(stored_names)}
        try:
            if not self._is_registered:
                self._beat()
            rows = self._database.write(_FINISH_AND_FETCH, values)
        except BrokerError:
            if finished:
                self._unacknowledged.add(finished)
            raise
        self._held.discard(finished)
        if not rows:
            return None
        taken = TakenJob(*rows[0])
        self._held.add(taken)
        return taken

    def give_back(self, taken: TakenJob) -> None:
        """If this fails, the heartbeat finds the job as a stray."""
        self._held.discard(taken)
        self._database.write(_GIVE_BACK, {"worker": self._worker_id, "ids": [taken.row_id]})

    def keep(self) -> None:
        """Do one round of the heartbeat."""
        stalled_since, self._stalled_since = self._stalled_since, {}  # after an error, the grace begins again
        row_ids = self._beat()
        self._acknowledge_again()
        self._give_back_strays(row_ids)
        self._recover_stalled(stalled_since)

    def leave(self) -> None:
        """Settle what is left, once no job runs."""
        self._acknowledge_again()
        self._change(_GIVE_BACK, list(self._beat()))
        self._for_heartbeats.write(_LEAVE, {"worker": self._worker_id})

    def _beat(self) -> set[int]:
        """Returns the rows that the database counts as this worker's."""
        rows = self._for_heartbeats.write(_BEAT, {"worker": self._worker_id})
        self._is_registered = True
        return {id for (id,) in rows}

    def _acknowledge_again(self) -> None:
        finished = self._unacknowledged.copy()
        self._change(_FINISH, [each.row_id for each in finished])
        self._unacknowledged.difference_update(finished)
        self._held.difference_update(finished)

    def _give_back_strays(self, row_ids: set[int]) -> None:
        """A fetch whose answer was lost leaves a job that nobody runs. For one round, the answer may be on its way."""
        strays = row_ids - {each.row_id for each in self._held.copy()}
        self._change(_GIVE_BACK, list(strays & self._strays))
        self._strays = strays - self._strays

    def _recover_stalled(self, stalled_since: dict[int, float]) -> None:
        now = time.monotonic()
        stalled = self._for_heartbeats.write(_STALLED, {"names": self._stored_names})
        self._stalled_since = {id: stalled_since.get(id, now) for (id,) in stalled}
        overdue = [id for id, since in self._stalled_since.items() if now - since >= _GRACE]
        if count := self._change(_RECOVER, overdue):
            log.warning("A worker's heartbeat has stopped. Its jobs go back to their queues: %d.", count)

    def _change(self, statement: str, row_ids: list[int]) -> int:
        """Returns how many rows the statement gives."""
        if not row_ids:
            return 0
        values = {"worker": self._worker_id, "names": self._stored_names, "ids": row_ids}
        return len(self._for_heartbeats.write(statement, values))
