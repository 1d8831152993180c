import asyncio
import inspect
import sys
from contextlib import suppress
from functools import cache
from urllib.parse import unquote

from arq import Retry, Worker, create_pool, func
from arq.connections import RedisSettings

from hosts import settings
from unijob._matrix import actions
from unijob._matrix.harness import NotApplicable
from unijob._matrix.probes import TIME_LIMIT

given = settings()
run = asyncio.Runner().run
_LIMIT = inspect.signature(Worker).parameters["job_timeout"].default


async def perform(context, action, mark, attempts):
    try:
        await actions.perform_on_a_loop(action, mark)
    except OSError:
        if attempts and context["job_try"] < attempts:
            raise Retry from None
        raise


default = {
    "queue_name": "default",
    "redis_settings": RedisSettings.from_dsn(given["broker"]),
    "functions": [func(perform, name="perform"), func(perform, name="timed", timeout=TIME_LIMIT)],
    "max_jobs": actions.threads(),
    "allow_abort_jobs": given.get("abort", False),
    "job_timeout": 1 if given["probe"] == "default_limit" else _LIMIT,
}
default["redis_settings"].password = unquote(default["redis_settings"].password)
if given["probe"] == "priority":
    default["poll_delay"] = 0.01  # with one job at a time it takes one for each poll, and the backlog is long
other = default | {"queue_name": "other"}


@cache
def pool():
    return run(create_pool(default["redis_settings"]))


def send(order):
    call = ("timed" if order.timeout else "perform", order.action, order.mark, order.attempts)
    return run(pool().enqueue_job(*call, _queue_name=order.queue, _defer_by=order.delay))


def cancel(job):
    with suppress(TimeoutError):  # it would wait for a worker to confirm
        run(job.abort(timeout=0))


def command(queues):
    if len(queues) > 1:
        raise NotApplicable
    return [sys.executable, "-m", "arq", f"{__name__}.{queues[0]}"]


def remains():
    failed = [result for result in run(pool().all_job_results()) if not result.success]
    return run(pool().zcard("default")), len(failed)


def timer():
    """A job that has started is locked for 10 s more than the longest timeout."""
    return {"seconds": _LIMIT + 10, "setting": "job_timeout", "then": "Back"}


def default_limit():
    return _LIMIT
