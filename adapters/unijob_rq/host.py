"""A host's RQ queues and registries: counting what they hold, and reading it."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from redis import Redis
from redis.client import Pipeline
from rq import Queue
from rq.job import Job

from unijob.adapter import (
    DEFAULT_PRIORITY,
    PRIORITIES,
    Counts,
    Native,
    Verdict,
    Waiting,
    dead_letters,
    envelope_in,
)
from unijob_engine.redis.client import borrow
from unijob_engine.redis.cursor import Entry, RedisCursor
from unijob_engine.redis.queues import RedisQueues
from unijob_rq.compat import registries_of_tied_jobs
from unijob_rq.job import BODY_SIZE, ENVELOPE, field_of_each, keys_of, rq_queue
from unijob_rq.native import call_in
from unijob_rq.scheduling import Promoter
from unijob_rq.stock import FAILURE_KEPT

RUN = "unijob_rq.run"

PRIORITY_SUFFIX = re.compile(r"\.p\d\Z")
"""With priorities, this ends the RQ queues of all but the default one."""


class HostQueues(RedisQueues):
    front = "L"
    body_size = BODY_SIZE
    namespace = "unijob-attached.rq"

    def __init__(self, connection: Redis, serializer: Any, priorities: bool) -> None:
        self.url, self.client = borrow("rq", connection)
        self._serializer = serializer
        self._priorities = priorities
        self._rq_queue = cache(self._make_rq_queue)
        self._promoter = Promoter()

    def ready_key(self, queue: str, priority: int) -> str:
        return str(self._rq_queue(queue, priority).key)

    def keys_in_use(self, queue: str) -> list[str]:
        registries = [rq.scheduled_job_registry.key for rq in self._rq_queues(queue)]
        return [*super().keys_in_use(queue), *registries, *keys_of("any")]

    def promote_due(self) -> None:
        queues = [rq for queue in self._sent_to() for rq in self._rq_queues(queue)]
        with self.talking() as client:
            self._promoter.promote_due(client, queues)

    def read(self, queue: str, key: str, entries: list[Entry]) -> list[Waiting | None]:
        ids = [id for id, _ in entries]
        scheduled = any(key == rq.scheduled_job_registry.key for rq in self._rq_queues(queue))
        with self.talking() as client:
            metas = field_of_each(client, ids, "meta")
            times_of_creation = field_of_each(client, ids, "created_at")
        found: list[Waiting | None] = []
        for (id, score), meta, created_at in zip(entries, metas, times_of_creation, strict=True):
            if not created_at:  # the job is gone, and only its id is left
                found.append(None)
                continue
            # In the scheduled registry the score is the due time. Elsewhere only a job that waits for another has one.
            due = score if scheduled else None
            delayed = score > time.time() if scheduled else bool(score)
            content = envelope_in(meta or b"", ENVELOPE) or partial(self._native, id, due)
            found.append(Waiting(queue, content, delayed=delayed))
        return found

    def forget(self, key: str, pipe: Pipeline, item: bytes) -> None:
        pipe.delete(*keys_of(item.decode(errors="replace")))

    def cursors(self, queue: str) -> list[RedisCursor]:
        theirs = self._rq_queues(queue)
        waiting = [each.key for rq in theirs for each in (rq.scheduled_job_registry, rq.deferred_job_registry)]
        return [*super().cursors(queue), *(self.cursor(queue, key, "Z") for key in waiting)]

    def queues(self) -> list[str]:
        with self.talking() as client:
            # Those with this prefix belong to an rq+redis:// URL on the same server.
            names = [each.name for each in Queue.all(client) if not each.name.startswith("unijob.rq")]
        return [*super().queues(), *self.our_names(names)]

    def our_names(self, names: Sequence[str]) -> list[str]:
        if self._priorities:
            names = [PRIORITY_SUFFIX.sub("", name) for name in names]
        return list(dict.fromkeys(names))

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        counts = super().counts(queues)
        with self.talking() as client:
            for queue, each in counts.items():
                theirs = self._rq_queues(queue)
                scheduled = [rq.scheduled_job_registry.key for rq in theirs]
                tied = [registry.key for rq in theirs for registry in registries_of_tied_jobs(rq)]
                due = sum(client.zcount(key, "-inf", time.time()) for key in scheduled)
                counts[queue] = replace(
                    each,
                    ready=(each.ready or 0) + due,
                    delayed=sum(map(client.zcard, scheduled + tied)) - due,
                    running=sum(
                        client.zcard(rq.started_job_registry.key) + client.llen(rq.intermediate_queue_key)
                        for rq in theirs
                    ),
                )
        return counts

    def verdict(self, queues: Sequence[str]) -> Verdict:
        keys = [rq.failed_job_registry.key for queue in queues for rq in self._rq_queues(queue)]
        with self.talking() as client:  # a score is the time of expiry, or -1 for none
            kept = sum(client.zcard(key) - client.zcount(key, 0, time.time() + FAILURE_KEPT + 1) for key in keys)
        return dead_letters(kept, "RQ's failed registry") or Verdict(True)

    def _native(self, id: bytes, due: float | None) -> Native | str:
        job = Job.fetch(id.decode(), self.client, self._serializer)
        return str(job.meta[ENVELOPE]) if job.func_name == RUN else call_in(job, due)

    def _rq_queues(self, queue: str) -> list[Queue]:
        levels = PRIORITIES if self._priorities else [DEFAULT_PRIORITY]
        return [self._rq_queue(queue, level) for level in levels]

    def _make_rq_queue(self, queue: str, priority: int) -> Queue:
        name = f"{queue}.p{priority}" if self._priorities and priority != DEFAULT_PRIORITY else queue
        return rq_queue(name, self.client, self._serializer)
