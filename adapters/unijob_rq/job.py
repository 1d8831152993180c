"""An envelope as an RQ job."""

import os
from typing import Any

from redis import Redis
from rq import Queue
from rq.job import Job, JobStatus
from rq.results import Result
from rq.serializers import JSONSerializer

ENVELOPE = "unijob"
"""This field holds the envelope. The envelope is not among the arguments, which RQ and its dashboards show."""

PARKED = "parked-"
"""This starts the id of the stand-in that shows a parked job in RQ's failed registry."""

# This Lua expression gives the size of the job whose id is in `item`.
BODY_SIZE = " + ".join(
    f"redis.call('HSTRLEN', '{Job.redis_job_namespace_prefix}' .. item, '{field}')"
    for field in (ENVELOPE, "meta", "data")
)

NO_LIMIT = -1  # or RQ's own 180 s would apply


def rq_queue(name: str, connection: Redis, serializer: Any) -> Queue:
    queue = Queue(name, connection=connection, serializer=serializer)
    queue.redis_server_version = (6, 2, 0)  # the oldest that unijob supports; told nothing, each queue would ask
    return queue


def describe(id: str, name: str, origin: str, status: JobStatus, connection: Redis) -> Job:
    """Make a job that shows the real name and has no arguments."""
    return Job.create(
        name,
        id=id,
        origin=origin,
        description=name,
        status=status,
        timeout=NO_LIMIT,
        connection=connection,
        serializer=JSONSerializer,
    )


def message_id(envelope_id: str) -> str:
    """Each send has a new id, since RQ overwrites a job that has the same, and a retry is sent while its job runs."""
    return f"{envelope_id}-{os.urandom(4).hex()}"


def field_of_each(client: Redis, ids: list[bytes], field: str) -> list[Any]:
    with client.pipeline(transaction=False) as pipe:
        for id in ids:
            pipe.hget(Job.key_for(id.decode(errors="replace")), field)
        return list(pipe.execute())


def keys_of(id: str) -> tuple[str, str]:
    return Job.key_for(id), Result.get_key(id)
