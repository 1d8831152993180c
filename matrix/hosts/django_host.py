"""django.tasks on django-tasks-db, since Django itself has no worker."""

import sys
from datetime import timedelta
from pathlib import Path

import django
from django.conf import settings as django_settings
from django.core.management import call_command
from django.tasks import task
from django.utils import timezone

from hosts import attach, settings
from unijob._matrix import actions

database = Path(settings()["folder"], "django.db")
django_settings.configure(
    INSTALLED_APPS=["django_tasks_db"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": database, "OPTIONS": {"timeout": 30}}},
    TASKS={"default": {"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": []}},
)
django.setup()
if not database.exists():
    call_command("migrate", verbosity=0)


@task
def perform(action, mark):
    actions.perform(action, mark)


@task
async def perform_async(action, mark):
    await actions.perform_async(action, mark)


attach(lambda: "django+tasks://")


def send(order):
    (perform_async if order.coroutine else perform).using(
        queue_name=order.queue,
        priority=None if order.priority is None else 9 - order.priority,
        run_after=order.delay and timezone.now() + timedelta(seconds=order.delay),
    ).enqueue(order.action, order.mark)


def command(queues):
    manage = f"import {__name__}, django.core.management as m; m.execute_from_command_line()"
    return [sys.executable, "-c", manage, "db_worker", "--queue-name", ",".join(queues)]


def remains():
    from django_tasks_db.models import DBTaskResult

    return DBTaskResult.objects.filter(status__in=["READY", "RUNNING"]).count(), DBTaskResult.objects.failed().count()
