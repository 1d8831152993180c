"""django.tasks in both directions. It comes with Django 6, which needs Python 3.12."""

import json
import os
import sys
from pathlib import Path

import pytest

OURS = {"BACKEND": "unijob.contrib.django.task_backend.UnijobBackend", "QUEUES": ["default", "mail"]}
THEIRS = {"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": []}
MANAGE = [sys.executable, "-m", "django"]
PRELUDE = """
import asyncio, datetime, pytest, unijob
from django.db import transaction
from django.tasks import default_task_backend as backend
from django.tasks.exceptions import TaskResultDoesNotExist
from django.utils import timezone
from unijob_contract import jobs, journal
from unijob_contract.waiting import wait_for

def finished(result):
    wait_for(lambda: result.refresh() or result.is_finished, 60)
    return result

def signals(result):
    return [each.status for each in journal.read() if each.mark == "signal" and each.id == result.id]
"""

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="django.tasks needs Python 3.12; CI runs it there")


@pytest.fixture
def project(make_site, monkeypatch):
    def make(name, tasks, **unijob):
        site = make_site(name)
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("django_tasks")), prepend=os.pathsep)
        monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "settings")
        monkeypatch.setenv("TEST_TASKS", json.dumps({"default": tasks}))
        monkeypatch.setenv("TEST_UNIJOB", json.dumps({"backend": site.url, "queue_prefix": site.prefix, **unijob}))
        site.manage = lambda *arguments: site.launch([*MANAGE, *arguments], UNIJOB_APP="")

        def run(code):
            (site.folder / "script.py").write_text(f"import django; django.setup()\n{PRELUDE}{code}")
            process = site.launch([sys.executable, "script.py"])
            assert process.wait() == 0, [each.log for each in site.workers]

        site.run = run
        return site

    return make


@pytest.mark.parametrize("name", ["huey+sqlite", "celery+amqp"])
def test_djangos_tasks_on_unijob(project, name):
    store = {"store": "sqlite:///store.db"} if "amqp" in name else {}
    site = project(name, OURS, overrides={"*.stalls": {"timeout": 0.2}}, **store)
    site.run("""
from errands import tasks
with transaction.atomic():
    for priority in (-100, -1, 0, 1, 100):
        tasks.note.using(priority=priority).enqueue(priority)
    transaction.set_rollback(True)
""")
    site.manage("unijob", "worker")
    site.wait(-100)
    assert [(run.mark, run.priority) for run in site.entries() if run.mark != "signal"] == list(
        zip([100, 1, 0, -1, -100], [0, 4, 5, 6, 9], strict=True)
    )
    site.run("""
from errands import tasks
due = timezone.now() + datetime.timedelta(seconds=1)
late = tasks.note.using(run_after=due).enqueue("late")
assert (late.status, late.attempts, backend.supports_get_result) == ("READY", 0, True)
assert (finished(late).return_value, late.attempts, late.started_at >= due) == (["late", 1], 1, True)
assert signals(late) == ["READY", "RUNNING", "SUCCESSFUL"]

asked = finished(asyncio.run(tasks.introspect.using(priority=7).aenqueue("async")))
assert asked.return_value == [asked.id, 1, ["async"], 7, "RUNNING"]
assert tasks.introspect.get_result(asked.id).task.priority == 7

failed = finished(tasks.fails.enqueue())
assert (failed.status, failed.attempts) == ("FAILED", 2)
assert [each.exception_class for each in failed.errors] == [ValueError] * 2
assert "attempt 2" in failed.errors[1].traceback
assert sorted(signals(failed)) == ["FAILED", "READY", "RUNNING", "RUNNING"]
# Django's own receiver logs the exception that is being handled.
assert [each.handling for each in journal.read() if vars(each).get("status") == "FAILED"] == ["ValueError('attempt 2')"]
assert finished(tasks.stalls.enqueue()).errors[0].exception_class is unijob.JobTimeout
unkept = finished(tasks.returns_a_socket.enqueue())
assert (unkept.status, sorted(signals(unkept))) == ("FAILED", ["FAILED", "READY", "RUNNING"])
with pytest.raises(TaskResultDoesNotExist):
    backend.get_result("never-seen")
""")


def test_inline_and_after_commit(project):
    project("inline", OURS | {"OPTIONS": {"after_commit": True}}).run("""
from errands import tasks
assert (tasks.note.enqueue("now").return_value, tasks.fails.enqueue().status) == (["now", 1], "FAILED")
assert not backend.supports_defer
for undone in (True, False):
    with transaction.atomic():
        tasks.note.enqueue(undone)
        assert undone not in [each.mark for each in journal.read()]
        transaction.set_rollback(undone)
assert [each.mark for each in journal.read() if each.mark != "signal"] == ["now", False]
""")


def test_jobs_on_the_hosts_tasks_backend(project):
    site = project("inline", THEIRS, backend="django+tasks://", queue_prefix=None, store="sqlite:///store.db")
    assert site.manage("migrate").wait() == 0
    site.run("""
jobs.note.using(priority=9).enqueue("last")
jobs.mail.enqueue("first")
jobs.ruled.enqueue("retried", ["OSError"])
jobs.fails.enqueue("parked")

@unijob.job(after_commit=False, keep_result=60, limit=unijob.Limit(on_conflict="discard"))
def at_once(): ...

with transaction.atomic():
    jobs.stalls.enqueue("cpu")
    for _ in range(2):  # the first has left nothing in the store that would drop the second
        with pytest.raises(unijob.UnsupportedOption, match="after_commit=False inside atomic"):
            at_once.enqueue()
""")
    site.manage("db_worker", "--queue-name", "*", "--no-startup-delay", "--no-reload", "--interval", "0.1")
    site.run("""
from django_tasks_db.models import DBTaskResult
wait_for(lambda: DBTaskResult.objects.finished().count() == 6, 60)
[failed] = DBTaskResult.objects.failed()
assert (failed.args_kwargs["args"][0], "in _follow" in failed.traceback) == ("unijob_contract.jobs.fails", True)
""")
    marks = site.marks()
    assert (marks[0], marks.index("last") > marks.index("cpu"), marks.count("retried")) == ("first", True, 2)


@pytest.mark.parametrize(
    ("tasks", "check"),
    [
        (
            THEIRS | {"QUEUES": ["default"]},
            "with pytest.raises(unijob.UnsupportedOption, match='QUEUES'): jobs.mail.enqueue(1)",
        ),
        (
            {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
            "jobs.ruled.enqueue(1, ['OSError']); assert len(journal.read()) == 2",
        ),
        (OURS, "with pytest.raises(unijob.ConfigurationError, match='hands its tasks'): jobs.note.enqueue(1)"),
    ],
)
def test_capabilities_come_from_the_hosts_backend(project, tasks, check):
    project("inline", tasks, backend="django+tasks://", queue_prefix=None).run(check)


def test_what_it_declares_agrees_with_the_matrix(project):
    project("inline", THEIRS, backend="django+tasks://", queue_prefix=None).run("""
from unijob._config.settings import settings
from unijob._matrix import cells, tables
[row] = [each for each in tables.shipped()["rows"] if "django" in each["set_up"] and each["view"] == "attached"]
assert cells.disagreements(settings().adapter.capabilities("other"), row["results"]) == []
""")
