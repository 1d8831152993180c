"""Django projects as people set them up, each with one `backend` value, and the worker command that `check` prints."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from unijob_contract import journal
from unijob_contract.deployment import Worker
from unijob_contract.waiting import wait_for

HOSTS = {
    "shop.celery.app": "CELERY_BROKER_URL = URL; CELERY_WORKER_CONCURRENCY = 1",
    "django_rq": 'INSTALLED_APPS += ["django_rq"]; RQ_QUEUES = {"default": {"URL": URL}}',
    "django_dramatiq": 'INSTALLED_APPS += ["django_dramatiq"]; '
    'DRAMATIQ_BROKER = {"BROKER": "dramatiq.brokers.redis.RedisBroker", "OPTIONS": {"url": URL}, "MIDDLEWARE": []}',
    "huey.contrib.djhuey": 'INSTALLED_APPS += ["huey.contrib.djhuey"]; HUEY = {"url": URL, "immediate": False}',
}
FILES = {
    "manage.py": """
import os, django.core.management
os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
django.core.management.execute_from_command_line()
""",
    "shop/__init__.py": "",
    "shop/celery.py": """
import celery
app = celery.Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
""",
    "shop/jobs.py": """
import unijob
from unijob_contract import journal

@unijob.job(retry=unijob.Retry(attempts=2, wait=0.2))
def fails():
    journal.write("run")
    raise OSError
""",
}


class Project:
    def __init__(self, folder, url, settings):
        self.folder = folder
        (folder / "shop").mkdir()
        common = f"""URL = {url!r}; SECRET_KEY = "x"; USE_TZ = True; INSTALLED_APPS = ["unijob.contrib.django", "shop"]
DATABASES = {{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}}}}
"""
        for name, text in (FILES | {"shop/settings.py": common + settings}).items():
            (folder / name).write_text(text)
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.environment = os.environ | {"PATH": path}

    def manage(self, *arguments, code=0):
        command = [sys.executable, "manage.py", *arguments]
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def enqueue(self, code=0):
        return self.manage("shell", "-c", "import shop.jobs; shop.jobs.fails.enqueue()", code=code)

    def work_until_parked(self, command, **environment):
        worker = Worker(["sh", "-c", command], self.environment | environment, self.folder / "worker.log")
        try:
            wait_for(lambda: "(parked)" in worker.log, 60, lambda: worker.log)
        finally:
            worker.kill()


@pytest.fixture
def url(server):
    yield server("redis").url.removesuffix("0") + "2"
    with server("redis").client() as client:
        client.select(2)
        client.flushdb()


@pytest.mark.parametrize(
    "backend", [pytest.param(each, marks=[pytest.mark.newest] * each.startswith("django_")) for each in HOSTS]
)
def test_retries_and_the_failed_set_hold_on_the_command_that_check_prints(tmp_path, url, backend):
    project = Project(tmp_path, url, f'{HOSTS[backend]}; UNIJOB = {{"backend": "{backend}", "outbox": False}}')
    project.enqueue()
    report = json.loads(project.manage("unijob", "check", "--json"))
    few = " --processes 1" if backend == "django_dramatiq" else ""
    project.work_until_parked(report["worker"] + few)
    assert [run.attempt for run in journal.read()] == [1, 2]
    assert "shop.jobs.fails" in project.manage("unijob", "failed", "list")


@pytest.mark.newest
def test_django_rq_runs_jobs_in_the_caller_without_async(tmp_path, url):
    settings = HOSTS["django_rq"] + '; RQ_QUEUES["default"]["ASYNC"] = False; UNIJOB = {"backend": "django_rq"}'
    assert "OSError" in Project(tmp_path, url, settings).enqueue()  # it is logged, and not raised
    assert journal.marks()


@pytest.mark.parametrize(
    ("backend", "eager", "command"),
    [
        ("shop.celery.app", "CELERY_TASK_ALWAYS_EAGER = True", "celery -A shop.celery worker"),
        pytest.param(
            "django_rq", 'RQ_QUEUES["default"]["ASYNC"] = False', "python manage.py rqworker", marks=pytest.mark.newest
        ),
    ],
)
def test_a_worker_with_eager_settings_loses_no_job_from_the_broker(tmp_path, url, backend, eager, command):
    settings = f'{HOSTS[backend]}; UNIJOB = {{"backend": "{backend}", "outbox": False}}'
    project = Project(tmp_path, url, f'{settings}\nimport os\nif "EAGER" in os.environ: {eager}')
    project.enqueue()
    project.work_until_parked(command, EAGER="1", DJANGO_SETTINGS_MODULE="shop.settings")
    assert [run.attempt for run in journal.read()] == [1, 2]
    assert "shop.jobs.fails" in project.manage("unijob", "failed", "list")


def test_the_setting_without_the_app_is_an_error_and_runs_no_job_in_the_request(tmp_path):
    project = Project(tmp_path, "", 'INSTALLED_APPS = ["shop"]; UNIJOB = {"backend": "thread://"}')
    assert "in INSTALLED_APPS" in project.enqueue(code=1)
    assert journal.marks() == []
