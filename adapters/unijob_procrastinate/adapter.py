"""The adapter: what the core asks for, and which part of this package answers."""

from collections.abc import Hashable, Iterator, Sequence

from unijob.adapter import (
    Adapter,
    BackendURL,
    Capabilities,
    Choose,
    Counts,
    Envelope,
    Move,
    Parked,
    Verdict,
    Waiting,
    Worker,
    require_version,
)
from unijob_procrastinate import schema, sending
from unijob_procrastinate.address import Address
from unijob_procrastinate.database import Database
from unijob_procrastinate.failed import FailedJobs, Visit
from unijob_procrastinate.mapping import Namespace, prefix_of
from unijob_procrastinate.waiting import WaitingJobs
from unijob_procrastinate.worker import serve

_CONNECTIONS_FOR_EACH_PROCESS = 8

_SETTINGS_THAT_LOSE_JOBS = {
    "fsync": "a power cut can destroy its data",
    "synchronous_commit": "a crash of the server loses the jobs that it accepted last",
}
_DESTROY = """
    with failed as (delete from unijob.failed_jobs where starts_with(queue_name, %(start)s))
    delete from unijob.procrastinate_jobs where queue_name = any(%(names)s)
"""


class ProcrastinateAdapter(Adapter):
    skips_paused_queues = True

    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        require_version(f"{url.scheme}://", procrastinate="3.10", psycopg="3.2.4")
        self.name = str(url)
        self._address = Address(url)
        self._namespace = Namespace(prefix)
        self._database = Database(self._address, _CONNECTIONS_FOR_EACH_PROCESS)
        self._waiting = WaitingJobs(self._database, self._namespace)
        self._failed = FailedJobs(self._database, self._namespace)

    # Sending and running.

    def capabilities(self, queue: str) -> Capabilities:
        return Capabilities(queue_order="fair")

    def send(self, envelopes: Sequence[Envelope]) -> None:
        self.resend(envelopes)

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        sending.send(self._database, self._namespace, envelopes, front=front)

    def park(self, parked: Parked) -> None:
        self._failed.add(parked)

    def work(self, worker: Worker) -> None:
        serve(self._database, self._namespace, worker)

    def store(self) -> str:
        return self._address.for_sqlalchemy()

    def full_name(self) -> str:
        return self._address.in_full()

    # `status`, `jobs` and `--burst`.

    def queues(self) -> list[str]:
        queues = [self._namespace.queue_of(name) for name in self._waiting.full_names()]
        return [queue for queue in queues if queue]

    def prefixes(self) -> list[str]:
        return sorted({prefix_of(name) for name in self._waiting.full_names()} - {""})

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        return self._waiting.counts(queues)

    def busy(self, queues: Sequence[str]) -> bool:
        return self._waiting.any_due_or_running(queues)

    def browse(self, queue: str, *, delayed: bool) -> Iterator[Waiting]:
        return self._waiting.browse(queue, delayed=delayed)

    def heads(self, queue: str) -> list[Waiting]:
        return self._waiting.heads(queue)

    def verdict(self, queues: Sequence[str]) -> Verdict:
        with self._database.connection() as db:
            if schema.exists(db):
                return Verdict(True)
        return Verdict(True, "Its database has no schema unijob yet; check the URL.")

    # `failed` and the dashboard.

    def sweep_parked(self, visit: Visit) -> None:
        self._failed.sweep(visit)

    def find_parked(self, id: str, visit: Visit) -> None:
        self._failed.find(id, visit)

    def parked_page(self, after: str, most: int) -> tuple[list[Parked], str]:
        return self._failed.page(after, most)

    # `migrate`.

    def sweep_waiting(self, queues: Sequence[str], choose: Choose, move: Move) -> None:
        self._waiting.sweep(queues, choose, move)

    def place(self) -> Hashable:
        return self._address.identity(), self._namespace.start

    # `check` and `probe`.

    def missing_rights(self, queues: Sequence[str]) -> list[str]:
        with self._database.connection() as db:
            return schema.missing_rights(db)

    def risks(self, queues: Sequence[str]) -> list[str]:
        query = "select name from pg_settings where name = any(%(names)s) and setting = 'off' order by name"
        turned_off = self._database.read(query, {"names": list(_SETTINGS_THAT_LOSE_JOBS)})
        return [
            f"PostgreSQL has {name} = off, so {_SETTINGS_THAT_LOSE_JOBS[name]}. Set {name} = on."
            for (name,) in turned_off
        ]

    def destroy(self) -> None:
        names = [self._namespace.stored_name(queue) for queue in self.queues()]
        if names:
            self._database.write(_DESTROY, {"start": self._namespace.start, "names": names})
