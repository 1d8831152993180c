"""Moving unijob's due jobs out of RQ's scheduled registries, where no RQ scheduler does.

The host's own jobs stay there, however long they are overdue, and ours have to be found among them.
"""

import time
from collections.abc import Sequence
from typing import Any

from rq import Queue
from rq.job import Job
from rq.scheduler import RQScheduler

from unijob._lua import EVEN_WHEN_FULL

_PAGE = 200
_START_OVER_EVERY = 60.0

# KEYS: for each queue its scheduler's lock, its registry and its list. ARGV: the time, how jobs' keys start, and for
# each queue how many of the host's jobs have been passed, and the last of those. It returns whether more are due, and
# those two for each queue. If that job has moved, others have come or gone before it, and the search starts over.
# A scheduler reads a registry only once it has the lock, so the two never move the same job.
_PROMOTE = f"""
local reply = {{0}}
for queue = 1, #KEYS / 3 do
    local lock, registry, list = unpack(KEYS, 3 * queue - 2, 3 * queue)
    local passed, last = tonumber(ARGV[2 * queue + 1]), ARGV[2 * queue + 2]
    if redis.call('EXISTS', lock) == 0 then
        if passed > 0 and redis.call('ZRANK', registry, last) ~= passed - 1 then passed = 0 end
        local final = math.min(redis.call('ZCOUNT', registry, '-inf', ARGV[1]), passed + {_PAGE})
        if final == passed + {_PAGE} then reply[1] = 1 end
        for _, id in ipairs(final > passed and redis.call('ZRANGE', registry, passed, final - 1) or {{}}) do
            local job = ARGV[2] .. id
            if redis.call('HGET', job, 'timeout') == '-1'
                and string.find(redis.call('HGET', job, 'meta') or '', 'enqueued_at', 1, true) then
                {EVEN_WHEN_FULL}
                redis.call('ZREM', registry, id)
                redis.call('HSET', job, 'status', 'queued')
                redis.call('RPUSH', list, id)
            else
                passed, last = passed + 1, id
            end
        end
    end
    reply[#reply + 1] = {{passed, last}}
end
return reply
"""


class Promoter:
    """It remembers how far it has got in each registry, so that the host's overdue jobs are not read every time."""

    def __init__(self) -> None:
        self._passed: dict[str, Any] = {}
        self._started = time.monotonic()

    def promote_due(self, client: Any, queues: Sequence[Queue]) -> None:
        # One job may have come as another went, which leaves the last one in its place.
        if time.monotonic() - self._started > _START_OVER_EVERY:
            self._passed, self._started = {}, time.monotonic()
        keys = []
        for queue in queues:
            keys += [RQScheduler.get_locking_key(queue.name), queue.scheduled_job_registry.key, queue.key]
        more = bool(queues)
        while more:
            arguments = [time.time(), Job.redis_job_namespace_prefix]
            for queue in queues:
                arguments += self._passed.get(queue.name, [0, ""])
            more, *passed = client.eval(_PROMOTE, len(keys), *keys, *arguments)
            self._passed = {queue.name: each for queue, each in zip(queues, passed, strict=True)}
