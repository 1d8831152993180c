"""Taskiq on a Redis stream, which is the one of its Redis brokers that acknowledges a job."""

import asyncio
import os
import shlex
from datetime import UTC, datetime, timedelta
from functools import cache

from redis import Redis
from taskiq import SimpleRetryMiddleware, TaskiqScheduler
from taskiq_redis import ListRedisScheduleSource, RedisStreamBroker

from hosts import BIN, settings
from unijob._matrix import actions

given = settings()
run = asyncio.Runner().run

# A worker's queues are set in code. The sender names both, so that each has its consumer group before its first job.
first, *others = os.environ.get("QUEUES", "default,other").split(",")
broker = RedisStreamBroker(given["broker"], queue_name=first, additional_streams=dict.fromkeys(others, ">"))
if given["probe"] == "order":
    broker.count = 10  # it reads 100 jobs of each queue in turn, which is more than the probe sends
if given.get("retry"):
    broker.add_middlewares(SimpleRetryMiddleware())
schedules = ListRedisScheduleSource(given["broker"])
scheduler = TaskiqScheduler(broker, [schedules])


@broker.task
async def perform(action, mark):
    await actions.perform_on_a_loop(action, mark)


@cache
def connect():
    run(broker.startup())


def send(order):
    connect()
    kicker = perform.kicker().with_labels(queue_name=order.queue)
    if order.timeout:
        kicker = kicker.with_labels(timeout=order.timeout)
    if order.attempts:
        kicker = kicker.with_labels(retry_on_error=True, max_retries=order.attempts)
    if order.delay:
        due = datetime.now(UTC) + timedelta(seconds=order.delay)
        return run(kicker.schedule_by_time(schedules, due, order.action, order.mark))
    return run(kicker.kiq(order.action, order.mark))


def command(queues):
    connect()
    sizes = ["--workers", "1", "--max-async-tasks", str(actions.threads())]
    worker = ["env", f"QUEUES={','.join(queues)}", f"{BIN}/taskiq", "worker", f"{__name__}:broker", *sizes]
    if not given.get("scheduler"):
        return worker
    only_one = ["flock", "--nonblock", f"{given['folder']}/scheduler"]  # two would each send every job
    beside = [*only_one, f"{BIN}/taskiq", "scheduler", f"{__name__}:scheduler", "--update-interval", "1"]
    return ["sh", "-c", f"{shlex.join(beside)} & exec {shlex.join(worker)}"]


def remains():
    [group] = Redis.from_url(given["broker"]).xinfo_groups("default")
    return group["pending"] + group["lag"], 0


def timer():
    return {"seconds": broker.idle_timeout / 1000, "setting": "idle_timeout", "then": "Back"}


def default_limit():
    return None
