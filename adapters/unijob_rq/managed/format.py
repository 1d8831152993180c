"""RQ's keys and jobs. RQ has no priorities, so each queue is ten RQ queues."""

import zlib
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any

import msgspec
from redis import Redis
from redis.client import Pipeline
from rq import Queue
from rq.job import Job, JobStatus
from rq.results import Result
from rq.serializers import JSONSerializer
from rq.utils import utcformat

from unijob._raw_pipeline import Command
from unijob.adapter import Envelope, Parked
from unijob_engine.redis.format import RedisFormat
from unijob_rq.job import BODY_SIZE, ENVELOPE, NO_LIMIT, PARKED, describe, field_of_each, keys_of, message_id, rq_queue

_SHOWN_PRIORITY = 5  # a parked job stands in the failed registry of this one of its queue's ten
_JOB_KEY = Job.redis_job_namespace_prefix.encode()
_RESULTS_KEY = Result.get_key("").encode()
_KEY_PREFIX = Job.redis_job_namespace_prefix.removesuffix(":job:")


class RQFormat(RedisFormat):
    front = "L"
    body_size = BODY_SIZE
    body = f"redis.call('HGET', '{Job.redis_job_namespace_prefix}' .. item, '{ENVELOPE}')"

    def __init__(self, namespace: str, client: Redis) -> None:
        super().__init__(namespace, client)
        self.rq_queue = cache(self._rq_queue)

    def ready_key(self, queue: str, priority: int) -> str:
        return str(self.rq_queue(queue, priority).key)

    def pushes(self, key: str, envelopes: Sequence[Envelope]) -> list[Command]:
        """RQ's own `enqueue_job` takes six commands for each, and writes a dozen empty fields."""
        origin = self.rq_queue(envelopes[0].queue, envelopes[0].priority).name.encode()
        now = utcformat(datetime.now(UTC)).encode()
        shared = [b"origin", origin, b"created_at", now, b"enqueued_at", now, b"status", b"queued", b"timeout", b"-1"]
        ids = [message_id(each.id) for each in envelopes]
        hashes = [
            [b"HSET", _JOB_KEY + id.encode(), *shared, *_call(each.job), ENVELOPE.encode(), each.dumps().encode()]
            for id, each in zip(ids, envelopes, strict=True)
        ]
        listed = [b"SADD", Queue.redis_queues_keys.encode(), key.encode()]
        return [*hashes, listed, [b"RPUSH", key.encode(), *map(str.encode, ids)]]

    def payloads(self, key: str, items: list[bytes]) -> list[bytes | None]:
        return field_of_each(self.client, items, ENVELOPE)

    def deletes(self, key: str, item: bytes) -> list[Command]:
        return [[b"DEL", _JOB_KEY + item, _RESULTS_KEY + item]]

    def message(self, key: str, item: bytes) -> bytes:
        fields = self.fields(item)
        if not fields:
            return item
        if envelope := fields.get(ENVELOPE.encode()):
            return envelope
        return msgspec.json.encode({name.decode(errors="replace"): value for name, value in fields.items()})

    def fields(self, id: bytes) -> dict[bytes, bytes]:
        fields: Any = self.client.hgetall(_JOB_KEY + id)
        return dict(fields)

    def on_park(self, pipe: Pipeline, field: str, parked: Parked) -> None:
        """A stand-in shows the job in RQ's failed registry, and requeuing that retries the job."""
        queue = self.rq_queue(parked.queue, _SHOWN_PRIORITY)
        job = describe(PARKED + field, parked.job or "unreadable", queue.name, JobStatus.FAILED, self.client)
        job.save(pipeline=pipe)
        pipe.sadd(queue.redis_queues_keys, queue.key)
        pipe.zadd(queue.failed_job_registry.key, {job.id: "+inf"})
        Result.create_failure(job, NO_LIMIT, parked.error.traceback or str(parked.error), pipeline=pipe)

    def on_unpark(self, pipe: Pipeline, field: str, parked: Parked) -> None:
        pipe.zrem(self.rq_queue(parked.queue, _SHOWN_PRIORITY).failed_job_registry.key, PARKED + field)
        pipe.delete(*keys_of(PARKED + field))

    def destroy(self) -> None:
        client: Any = self.client
        for key in client.scan_iter(f"{_KEY_PREFIX}:*:{self.namespace}:*", count=1000):
            if key.startswith(f"{_KEY_PREFIX}:workers:".encode()):
                for worker in client.smembers(key):
                    client.srem(f"{_KEY_PREFIX}:workers", worker)
                    client.delete(worker, worker + b":executions")
            elif key.startswith(f"{_KEY_PREFIX}:wip:".encode()):
                for run in map(bytes.decode, client.zrange(key, 0, -1)):
                    client.delete(f"{_KEY_PREFIX}:execution:{run}")
                    client.delete(f"{_KEY_PREFIX}:executions:{run.partition(':')[0]}")
            client.delete(key)
        for key in client.sscan_iter(Queue.redis_queues_keys, f"*:{self.namespace}:*"):
            client.srem(Queue.redis_queues_keys, key)

    def _rq_queue(self, queue: str, priority: int) -> Queue:
        return rq_queue(f"{self.namespace}:{queue}:{priority}", self.client, JSONSerializer)


@lru_cache(1000)
def _call(name: str) -> tuple[bytes, ...]:
    """The fields that show a job's name, with no arguments."""
    return b"description", name.encode(), b"data", zlib.compress(JSONSerializer.dumps((name, None, (), {})))
