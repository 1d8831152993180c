import socket
import sys
import time

from django.dispatch import receiver
from django.tasks import signals, task

import unijob
from unijob_contract import journal


@task
def note(mark):
    journal.write(mark)
    return (mark, 1)


@task(takes_context=True, queue_name="mail")
async def introspect(context, mark):
    journal.write(mark)
    found = context.task_result
    return [found.id, context.attempt, found.args, found.task.priority, found.status]


@task(takes_context=True, retry=unijob.Retry(attempts=2, wait=0))
def fails(context):
    raise ValueError(f"attempt {context.attempt}")


@task(retry=unijob.Retry(wait=0))
def returns_a_socket():
    return socket.socket()


@task
def stalls():
    time.sleep(60)


@receiver([signals.task_enqueued, signals.task_started, signals.task_finished])
def hear(task_result, **details):
    journal.write_outside("signal", id=task_result.id, status=task_result.status, handling=repr(sys.exception()))
