"""Moving unijob's due jobs out of RQ's scheduled registries, where no RQ scheduler does. The host's own stay there."""

import time
from collections.abc import Iterable
from typing import Any

from rq import Queue
from rq.job import Job
from rq.scheduler import RQScheduler

from unijob._lua import EVEN_WHEN_FULL

# KEYS: for each queue its scheduler's lock, its registry and its list. ARGV: the time, and how jobs' keys start.
# A scheduler reads a registry only once it has the lock, so the two never move the same job.
_PROMOTE = f"""
local moved = 0
for n = 1, #KEYS, 3 do
    local unattended = redis.call('EXISTS', KEYS[n]) == 0
    local due = unattended and redis.call('ZRANGEBYSCORE', KEYS[n + 1], 0, ARGV[1], 'LIMIT', 0, 5000) or {{}}
    for _, id in ipairs(due) do
        if moved < 200 and redis.call('HGET', ARGV[2] .. id, 'timeout') == '-1'
            and string.find(redis.call('HGET', ARGV[2] .. id, 'meta') or '', 'enqueued_at', 1, true) then
            {EVEN_WHEN_FULL}
            redis.call('ZREM', KEYS[n + 1], id)
            redis.call('HSET', ARGV[2] .. id, 'status', 'queued')
            redis.call('RPUSH', KEYS[n + 2], id)
            moved = moved + 1
        end
    end
end
return moved
"""


def promote_due(client: Any, queues: Iterable[Queue]) -> None:
    keys = [
        key for rq in queues for key in (RQScheduler.get_locking_key(rq.name), rq.scheduled_job_registry.key, rq.key)
    ]
    while keys and client.eval(_PROMOTE, len(keys), *keys, time.time(), Job.redis_job_namespace_prefix):
        pass
