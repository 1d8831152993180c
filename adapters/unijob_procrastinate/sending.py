"""Adding jobs to Procrastinate's table."""

from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec
from psycopg import errors

from unijob.adapter import Envelope
from unijob.errors import BrokerError, SendRefused
from unijob_procrastinate.database import Database, write
from unijob_procrastinate.mapping import TASK, Namespace, as_row

# A batch travels as one JSON value, which is much quicker to write than an array of composite values.
_JOBS = (
    "jsonb_to_recordset(%(jobs)s::jsonb) as job(queue_name text, priority int, args jsonb, scheduled_at timestamptz)"
)
_DEFER = f"""
    select from unijob.procrastinate_defer_jobs_v1(array(
        select (queue_name, '{TASK}', priority, null, null, args, scheduled_at)::unijob.procrastinate_job_to_defer_v1
        from {_JOBS}
    ))
"""
# Of two jobs with the same priority, the one with the lower id runs first.
_DEFER_TO_THE_FRONT = f"""
    insert into unijob.procrastinate_jobs (id, queue_name, task_name, priority, args, scheduled_at)
    select -nextval('unijob.procrastinate_jobs_id_seq'), queue_name, '{TASK}', priority, args, scheduled_at
    from {_JOBS}
"""


def send(database: Database, namespace: Namespace, envelopes: Sequence[Envelope], *, front: bool) -> None:
    now = datetime.now(UTC)
    jobs = msgspec.json.encode([as_row(envelope, namespace, now) for envelope in envelopes]).decode()
    with database.connection() as db:
        try:
            write(db, _DEFER_TO_THE_FRONT if front else _DEFER, {"jobs": jobs})
            return
        except (errors.DataError, errors.ProgramLimitExceeded) as error:
            reason = type(error).__name__  # the server's own words may quote the job's arguments
    if len(envelopes) > 1:
        _send_one_by_one(database, namespace, envelopes, front=front)
        return
    raise SendRefused(
        f"{database.address.url} cannot store the job ({reason}). "
        "Pass it less data, and use a database whose encoding is UTF8.",
        refused=[envelopes[0].id],
        for_good=True,
    )


def _send_one_by_one(database: Database, namespace: Namespace, envelopes: Sequence[Envelope], *, front: bool) -> None:
    """Find the job for which a batch was refused."""
    confirmed: list[str] = []
    try:
        for envelope in envelopes:
            send(database, namespace, [envelope], front=front)
            confirmed.append(envelope.id)
    except BrokerError as error:
        error.confirmed = frozenset(confirmed)
        raise
