"""Bridged Huey tasks on real workers, and their way onto the bridge and back."""

import json
import os
import subprocess
import sys

import huey
import pytest
from huey.exceptions import TaskException

import unijob
from bridge import huey_shop
from unijob._config.settings import settings
from unijob_contract import journal
from unijob_contract.deployment import Deployment
from unijob_huey import HueyAdapter

MOVING = """
import json, os, unijob, unijob_huey
from bridge.huey_shop import huey

given = json.loads(os.environ["TEST_OPTIONS"])
unijob.configure(unijob_huey.HueyAdapter(huey), backends={"new": os.environ["UNIJOB_URL"]}, **given)
"""

DJANGO = {
    "settings.py": """
SECRET_KEY = "test"
INSTALLED_APPS = ["huey.contrib.djhuey", "unijob.contrib.django", "store"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}}
HUEY = {"huey_class": "huey.SqliteHuey", "filename": "huey.db", "consumer": {"workers": 1, "flush_locks": True}}
UNIJOB = {"backend": "huey+sqlite:///jobs.db", "bridge": "huey.contrib.djhuey", "outbox": False}
""",
    "store/__init__.py": "",
    "store/tasks.py": """
from django.db import connection
from huey import crontab
from huey.contrib import djhuey
from unijob_contract import journal

@djhuey.db_task()
@djhuey.lock_task("stale")
def query(number):
    with connection.cursor() as cursor:
        journal.write_outside(cursor.execute("select %s + 1", [number]).fetchone()[0])

@djhuey.db_periodic_task(crontab(minute="0", hour="3"))
def nightly():
    pass
""",
    "send.py": """
import django
django.setup()
from huey.contrib import djhuey
from store import tasks

djhuey.lock_task("stale").__enter__()
tasks.query(1)
djhuey.enqueue(tasks.query.s(2))
assert djhuey.HUEY.pending_count() == 0
""",
}


@pytest.fixture
def shop(tmp_path, monkeypatch, own_hooks):
    options = {"filename": str(tmp_path / "huey.db")}
    monkeypatch.setenv("TEST_HUEY_SHOP", json.dumps(options))
    return huey_shop.make(**options)


def test_a_worker_does_what_hueys_did_and_huey_hears_of_a_kill(make_site, shop):
    site = make_site("rq+redis", app="bridge.huey_shop")
    worker = site.start("-c", "1")
    shop.flaky(1)
    killed, after_it = shop.huey.enqueue(shop.dies.s("once").then(shop.note).error(shop.note))
    with pytest.raises(TaskException, match="never starts twice"):
        killed.get(blocking=True, timeout=40)
    site.until(lambda: any(mark.startswith("HueyException") for mark in site.marks()))
    site.wait("flaky", 2)

    if huey_shop.HAS_CHORDS:
        with pytest.raises(TaskException):
            after_it.get()
        members = [shop.slow.s(timeout=0.1), shop.gated.s("cancelled")]
        result = shop.huey.enqueue(huey.chord(members, shop.note.s()))
        site.wait("cancelled")
        unijob.cancel(members[1].id)
        timed_out, skipped = result.get(blocking=True, timeout=40)
        assert "TaskTimeout" in timed_out.metadata["error"]
        assert repr(skipped) == "SKIPPED"
        assert "its chord has counted it" in site.command("failed", "retry", members[0].id, code=1).stderr

    worker.stop()
    assert site.marks().count("once") == 1
    assert killed.id in [each.id for each in site.parked()]
    assert site.marks().index("startup") < site.marks().index("flaky")
    assert site.marks()[-1] == "shutdown"


def test_a_handler_may_send_an_interrupted_task_again(make_site, shop):
    site = make_site("huey+sqlite", app="bridge.huey_shop")
    shop.gated("stubborn")
    worker = site.start("-c", "1", "--grace", "0")
    site.wait("stubborn")
    worker.stop()
    assert (site.counts().ready, site.parked()) == (1, [])
    assert "signal error" not in site.marks()


class Move(Deployment):
    """`url` is the new backend's, and the default one is the host's own Huey."""

    remote = True

    def __init__(self, url, folder, shop):
        self.own = HueyAdapter(shop.huey)
        (folder / "moving_shop.py").write_text(MOVING)
        super().__init__(url, folder)

    def configure(self, overrides=None):
        self.options = {"store": f"sqlite:///{self.folder}/store.db", "overrides": overrides}
        unijob.configure(self.own, backends={"new": self.url}, **self.options)

    def environment(self, **more):
        return super().environment(UNIJOB_APP="moving_shop", **more)


@pytest.fixture
def move(shop, tmp_path):
    site = Move(f"huey+sqlite:///{tmp_path}/jobs.db", tmp_path, shop)
    yield site
    site.close()


def test_a_pipeline_that_is_half_done_moves_whole_and_comes_back(shop, move):
    *_, last = shop.huey.enqueue(shop.add.s(1, 2).then(shop.add, 4).then(shop.add, 8).then(shop.note))
    shop.huey.execute(shop.huey.dequeue())  # as Huey's consumer does
    delayed = shop.note.schedule(("delayed",), delay=3600)
    retried = shop.flaky(1)
    move.configure({"*.add": {"backend": "new"}})
    move.report("migrate", "--from", "default", "--to", "new", "--native")
    assert shop.huey.pending_count() == 0

    move.drain("--backend", "new", "-c", "1")
    routed_natively = {task.id: task.args for task in shop.huey.pending()}
    assert routed_natively == {last.id: (15,), retried.id: (1,)}
    assert settings().named("new").counts(["default"])["default"].failed == 0

    back = shop.add(10, 20)
    move.configure()
    move.report("migrate", "--from", "new", "--to", "default", "--native")
    move.launch([sys.executable, "-m", "huey.bin.huey_consumer", "moving_shop.huey"])
    assert back.get(blocking=True, timeout=40) == 30
    assert last.get(blocking=True, timeout=40) == 15
    move.wait("flaky", 2)
    [waiting] = move.until(shop.huey.scheduled)
    assert (waiting.id, waiting.eta) == (delayed.id, delayed.task.eta)


def test_djhuey_needs_only_its_settings_changed(tmp_path):
    (tmp_path / "store").mkdir()
    for name, text in DJANGO.items():
        (tmp_path / name).write_text(text)

    def python(*arguments):
        environment = os.environ | {"DJANGO_SETTINGS_MODULE": "settings"}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, check=False
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    python("send.py")
    python("-m", "django", "unijob", "worker", "--burst", "-c", "1")
    assert journal.marks() == [2, 3]
    [listed] = json.loads(python("-m", "django", "unijob", "schedules", "--json"))
    assert (listed["job"], listed["when"]) == ("store.tasks.nightly", "0 3 * * * (UTC)")
