"""`bridge` and `adopt` in Django's UNIJOB setting, in projects as people set them up."""

import json
import sqlite3
import sys
from contextlib import closing, contextmanager

import pytest

from attached.test_django_hosts import HOSTS, Project, url  # noqa: F401
from attached.test_monitors import events
from support.servers import free_port
from unijob_contract import journal
from unijob_contract.deployment import Worker
from unijob_contract.waiting import wait_for

ADOPTED = """
import unijob
from unijob_contract import journal

@unijob.job(aliases=["receipt"])  # an actor's name has no module
def receipt(order):
    journal.write("adopted", order=order)
"""
# What a producer does that still has the native task.
NATIVE_CALLS = {
    "shop.celery.app": "from shop.celery import app; app.send_task('shop.tasks.receipt', [7])",
    "django_rq": "import django_rq; django_rq.enqueue('shop.tasks.receipt', 7)",
    "django_dramatiq": "import dramatiq; "
    "dramatiq.get_broker().enqueue(dramatiq.Message('default', 'receipt', [7], {}, {}))",
    "huey.contrib.djhuey": "import huey; from huey.contrib.djhuey import HUEY; from django.conf import settings; "
    "f = lambda order: None; f.__module__ = 'shop.tasks'; "
    "huey.RedisHuey(HUEY.name, url=settings.URL).task(name='receipt')(f)(7)",
}

WITH_CELERYS_APPS = """
import json, os, sentry_sdk

class ToAFile(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            with open(os.environ["TEST_JOURNAL"] + ".sentry", "a") as file:
                file.write(json.dumps(event, default=str) + "\\n")

sentry_sdk.init("http://key@127.0.0.1/1", transport=ToAFile, auto_enabling_integrations=False, integrations=[
    __import__("sentry_sdk.integrations.celery", fromlist=["*"]).CeleryIntegration()
])
INSTALLED_APPS += ["django_celery_beat", "django_celery_results"]
DATABASES["default"]["OPTIONS"] = {"timeout": 30, "transaction_mode": "IMMEDIATE"}
CELERY_BROKER_URL = URL
CELERY_RESULT_BACKEND = "django-db"
CELERY_RESULT_EXTENDED = True
CELERY_BEAT_SCHEDULER = "django_celery_beat.schedulers:DatabaseScheduler"
UNIJOB = {"backend": "huey+sqlite:///jobs.db", "bridge": "shop.celery.app", "outbox": False}
"""
CELERY_TASKS = """
import celery
from unijob_contract import journal

@celery.shared_task
def order(number):
    celery.chord([double.s(number), double.s(1)], total.s()).delay()
    fails.delay()

@celery.shared_task
def double(number):
    return number * 2

@celery.shared_task
def total(numbers):
    return sum(numbers)

@celery.shared_task(autoretry_for=[OSError], max_retries=1, default_retry_delay=0)
def fails():
    raise OSError("refused")
"""
SCHEDULING = """
from django.core.management import call_command
from django.utils import timezone
from django_celery_beat.models import ClockedSchedule, PeriodicTask

call_command("migrate", verbosity=0)
now = ClockedSchedule.objects.create(clocked_time=timezone.now())
PeriodicTask.objects.create(name="first order", task="shop.tasks.order", args="[20]", clocked=now, one_off=True)
"""


@contextmanager
def running(project, command):
    environment = project.environment | {"DJANGO_SETTINGS_MODULE": "shop.settings"}
    process = Worker(["sh", "-c", f"exec env {command}"], environment, project.folder / f"{command.split()[0]}.log")
    try:
        yield process
    finally:
        process.kill()


@pytest.mark.parametrize(
    ("host", "worker"),
    [
        ("shop.celery.app", "celery -A shop.celery worker -P solo --without-mingle --without-gossip"),
        ("huey.contrib.djhuey", "python manage.py run_huey"),
        pytest.param("django_rq", "python manage.py rqworker", marks=pytest.mark.newest),
        pytest.param("django_dramatiq", "python manage.py rundramatiq --processes 1", marks=pytest.mark.newest),
    ],
)
def test_a_job_in_an_apps_tasks_module_adopts_the_native_task(tmp_path, url, host, worker):  # noqa: F811
    project = Project(tmp_path, url, f'{HOSTS[host]}; UNIJOB = {{"backend": "{host}", "adopt": True, "outbox": False}}')
    (tmp_path / "shop/tasks.py").write_text(ADOPTED)
    project.manage("shell", "-c", NATIVE_CALLS[host])
    with running(project, worker) as process:
        [run] = wait_for(journal.read, 60, lambda: process.log)
    assert (run.name, run.order) == ("shop.tasks.receipt", 7)


def test_rq_is_not_bridged(tmp_path):
    project = Project(tmp_path, "", 'UNIJOB = {"backend": "thread://", "bridge": "django_rq"}')
    assert 'Move it with "adopt": True' in project.manage("check", code=1)


@pytest.mark.newest
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="pyproject.toml installs django-celery-beat only on 3.11")
def test_database_schedules_results_and_sentry_work_as_before(tmp_path):
    project = Project(tmp_path, f"redis://127.0.0.1:{free_port()}", WITH_CELERYS_APPS)
    (tmp_path / "shop/tasks.py").write_text(CELERY_TASKS)
    project.manage("shell", "-c", SCHEDULING)

    def ended():
        with closing(sqlite3.connect(tmp_path / "shop.db", timeout=30)) as database:
            query = "select task_name, status, result from django_celery_results_taskresult where status != 'RETRY'"
            return {name: (status, result) for name, status, result in database.execute(query)}

    with (
        running(project, "celery -A shop.celery beat") as beat,
        running(project, "python manage.py unijob worker") as worker,
    ):
        wait_for(lambda: {"shop.tasks.total", "shop.tasks.fails"} <= ended().keys(), 60, lambda: beat.log + worker.log)
        worker.stop()

    assert ended()["shop.tasks.total"] == ("SUCCESS", "42")
    status, error = ended()["shop.tasks.fails"]
    assert (status, json.loads(error)["exc_type"]) == ("FAILURE", "OSError")
    [event] = events()
    assert event["transaction"] == "shop.tasks.fails"
    assert event["exception"]["values"][-1]["mechanism"]["type"] == "celery"
