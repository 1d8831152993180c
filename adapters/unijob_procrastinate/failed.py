"""The failed set. It has a table of its own, since Procrastinate keeps no error with a failed job."""

from collections.abc import Callable

from unijob.adapter import Parked, offset
from unijob_procrastinate.database import Database
from unijob_procrastinate.mapping import Namespace

Visit = Callable[[Parked], bool]

_SWEPT_AT_ONCE = 50
_HIGHEST_ID = 2**63 - 1

_RECORDS = "select id, queue_name, record from unijob.failed_jobs where starts_with(queue_name, %(start)s)"
_ADD = "insert into unijob.failed_jobs (queue_name, job_id, record) values (%(name)s, %(job_id)s, %(record)s)"
_REMOVE = "delete from unijob.failed_jobs where id = %(id)s"
_LAST_ID = "select coalesce(max(id), 0) from unijob.failed_jobs"
_OLDEST_FIRST = f"{_RECORDS} and id > %(after)s and id <= %(last_id)s order by id limit {_SWEPT_AT_ONCE}"
_NEWEST_FIRST = f"{_RECORDS} and id < %(before)s order by id desc limit %(most)s"
# The records that were taken over from the earlier adapter have no `job_id`.
_OF_ONE_JOB = f"{_RECORDS} and (job_id = %(job_id)s or job_id is null) order by id"


class FailedJobs:
    def __init__(self, database: Database, namespace: Namespace) -> None:
        self._database = database
        self._namespace = namespace

    def add(self, parked: Parked) -> None:
        values = {"name": self._namespace.full_name(parked.queue), "job_id": parked.id, "record": parked.dumps()}
        self._database.write(_ADD, values)

    def sweep(self, visit: Visit) -> None:
        """It stops at the last record that is there now, so a job that is retried and fails again is met once."""
        for (last_id,) in self._database.read(_LAST_ID):
            after = 0
            while records := self._read(_OLDEST_FIRST, after=after, last_id=last_id):
                self._visit(records, visit)
                after = max(records)

    def find(self, job_id: str, visit: Visit) -> None:
        if "\0" in job_id:  # it comes from a link or a command line, and PostgreSQL's text cannot hold that
            return
        self._visit(self._read(_OF_ONE_JOB, job_id=job_id), lambda parked: parked.id == job_id and visit(parked))

    def page(self, after: str, most: int) -> tuple[list[Parked], str]:
        # One record more tells whether another page follows.
        records = self._read(_NEWEST_FIRST, before=offset(after) or _HIGHEST_ID, most=most + 1)
        if len(records) <= most:
            return list(records.values()), ""
        records.popitem()
        return list(records.values()), str(min(records))

    def _read(self, query: str, **values: object) -> dict[int, Parked]:
        start = self._namespace.start
        rows = self._database.read(query, {"start": start, **values})
        return {id: Parked.loads(record, name.removeprefix(start)) for id, name, record in rows}

    def _visit(self, records: dict[int, Parked], visit: Visit) -> None:
        for id, parked in records.items():
            if visit(parked):
                self._database.write(_REMOVE, {"id": id})
