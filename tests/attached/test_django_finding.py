"""A Django project that has only added a library to INSTALLED_APPS, and names no backend."""

import sys

import pytest

from unijob_contract import journal
from unijob_contract.deployment import Worker
from unijob_contract.waiting import wait_for

from .test_django_hosts import HOSTS, Project, url  # noqa: F401

LIBRARY = {
    "__init__.py": "",
    "apps.py": """
import django.apps, unijob.contrib.django

class Config(django.apps.AppConfig):
    name = "thumbs"

    def ready(self):
        unijob.contrib.django.install()
        unijob.contrib.django.install()
""",
    "tasks.py": """
import unijob
from unijob_contract import journal

@unijob.job(queue="images", retry=unijob.Retry(attempts=2, wait=0.2, queue="images"), optional=["queue"])
def fails():
    journal.write("run")
    raise OSError
""",
}
ENQUEUE = """
import django.db.transaction, thumbs.tasks
with django.db.transaction.atomic():
    thumbs.tasks.fails.enqueue()
"""
ON_TASKS = (
    'INSTALLED_APPS += ["django_tasks_db"]; TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend", '
    '"QUEUES": []}}'
)
needs_tasks = pytest.mark.skipif(sys.version_info < (3, 12), reason="django.tasks needs Python 3.12")


def project_with(folder, broker, settings):
    project = Project(folder, broker, f'INSTALLED_APPS = ["thumbs", "shop"]\n{settings}')
    project.environment["DJANGO_SETTINGS_MODULE"] = "shop.settings"
    (folder / "thumbs").mkdir()
    for name, text in LIBRARY.items():
        (folder / "thumbs" / name).write_text(text)
    return project


@pytest.mark.parametrize(
    ("settings", "worker"),
    [
        pytest.param(HOSTS["shop.celery.app"], "celery -A shop.celery worker", id="celery"),
        pytest.param(HOSTS["django_rq"], "python manage.py rqworker", id="rq", marks=pytest.mark.newest),
        pytest.param(
            HOSTS["django_dramatiq"], "python manage.py rundramatiq -p 1", id="dramatiq", marks=pytest.mark.newest
        ),
        pytest.param(HOSTS["huey.contrib.djhuey"], "python manage.py run_huey", id="huey"),
        pytest.param(ON_TASKS, "python manage.py db_worker --no-startup-delay", id="tasks", marks=needs_tasks),
    ],
)
def test_a_librarys_job_runs_on_the_usual_worker(tmp_path, url, settings, worker):  # noqa: F811
    project = project_with(tmp_path, url, settings)
    if settings == ON_TASKS:
        project.manage("migrate")
    project.manage("shell", "-c", ENQUEUE)
    assert journal.marks() == []
    working = Worker(["sh", "-c", worker], project.environment, tmp_path / "worker.log")
    try:
        wait_for(lambda: len(journal.read()) >= 2, 60, lambda: working.log)
    finally:
        working.kill()
    assert [run.attempt for run in journal.read()] == [1, 2]


def test_a_celery_app_that_is_made_after_the_set_up_is_found_in_its_worker_too(tmp_path, url):  # noqa: F811
    project = project_with(tmp_path, url, HOSTS["shop.celery.app"])
    (tmp_path / "late.py").write_text("import django; django.setup()" + (tmp_path / "shop/celery.py").read_text())
    (tmp_path / "shop/celery.py").unlink()
    project.manage("shell", "-c", f"import late{ENQUEUE}")
    project.work_until_parked("celery -A late worker")


CHECK_AND_ENQUEUE = """
import django.core.checks, django.core.management, thumbs.tasks
print([(each.id, each.msg) for each in django.core.checks.run_checks()])
print("command", django.core.management.get_commands()["unijob"])
with django.db.transaction.atomic():
    try:
        thumbs.tasks.fails.enqueue()
    except Exception as error:
        print("refused", repr(error))
"""


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            f"{HOSTS['shop.celery.app']}; {HOSTS['huey.contrib.djhuey']}",
            '"huey.contrib.djhuey" or "shop.celery.app"',
        ),
        ('CELERY_BROKER_URL = "filesystem://"', 'UNIJOB = {"store": URL}'),
        pytest.param(
            'INSTALLED_APPS += ["django_rq"]; RQ_QUEUES = {"mail": {"URL": URL}}',
            'RQ_QUEUES has no queue "default"',
            marks=pytest.mark.newest,
        ),
    ],
    ids=["several", "no store", "unfit"],
)
def test_a_project_without_one_usable_queue_starts_and_is_told_by_the_check_and_by_enqueue(tmp_path, settings, message):
    printed = project_with(tmp_path, "redis://localhost:1", settings).manage("shell", "-c", CHECK_AND_ENQUEUE)
    checked = next(line for line in printed.splitlines() if "unijob.E003" in line)
    refused = next(line for line in printed.splitlines() if line.startswith("refused ConfigurationError"))
    assert message in checked
    assert message in refused
    assert journal.marks() == []


def test_with_no_queue_jobs_run_inline_and_a_foreign_jobs_module_stops_nothing(tmp_path):
    project = project_with(tmp_path, "", "")  # its Celery app has no broker
    (tmp_path / "shop/jobs.py").write_text("import a_scheduler_that_is_gone")
    printed = project.manage("shell", "-c", CHECK_AND_ENQUEUE, code=1)
    assert "unijob.W001" in printed
    assert "command unijob.contrib.django" in printed
    assert journal.marks() == ["run", "run"]


@pytest.mark.parametrize(
    ("settings", "backend"),
    [
        ('UNIJOB = {"queues": ["images"]}', "the Huey"),
        ('UNIJOB = {"backend": "thread://"}', "thread://"),
        ('INSTALLED_APPS += ["shop.late.Config", "unijob.contrib.django"]', "the Huey"),
    ],
    ids=["other keys", "a backend", "a later ready"],
)
def test_what_the_project_configures_is_kept_and_nothing_connects(tmp_path, settings, backend):
    project = project_with(tmp_path, "redis://localhost:1", f"{HOSTS['huey.contrib.djhuey']}; {settings}")
    (tmp_path / "shop/late.py").write_text("""
import django.apps, unijob, unijob_huey

class Config(django.apps.AppConfig):
    name = "shop.late"
    path = "."

    def ready(self):
        from huey.contrib.djhuey import HUEY
        unijob.configure(unijob_huey.HueyAdapter(HUEY))
""")
    show = "from unijob._config.settings import settings; print('on', settings().adapter.name)"
    assert f"on {backend}" in project.manage("shell", "-c", show)
