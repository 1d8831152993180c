"""RQ's own cancel and dependencies, and its timers. Its rate limit is one of concurrency."""

import math

from rq import Queue, defaults
from rq.command import send_stop_job_command

from hosts.rq_host import connection, given
from unijob._matrix import actions

_LIMIT = Queue.DEFAULT_TIMEOUT
if given["probe"] == "default_limit":
    Queue.DEFAULT_TIMEOUT = 1


def cancel(job):
    send_stop_job_command(connection, job.id) if job.is_started else job.cancel()


def send_flow():
    queue = Queue("default", connection=connection)
    members = [queue.enqueue(actions.perform, "a second", "member") for _ in range(2)]
    queue.enqueue(actions.perform, "note", "last", depends_on=members)


def timer():
    """An idle worker looks whether maintenance is due only when its wait for a job ends. Only a `Retry` reruns it."""
    wait = defaults.DEFAULT_WORKER_TTL - 15
    seconds = math.ceil(defaults.DEFAULT_MAINTENANCE_TASK_INTERVAL / wait) * wait
    return {"seconds": seconds, "setting": "maintenance_interval", "then": "Back" if "attach" in given else "Failed"}


def default_limit():
    return _LIMIT
