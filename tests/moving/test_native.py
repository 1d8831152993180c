"""The hosts' own tasks: adopted, counted and converted."""

import json
import os
import pickle
import sys
import time
from pathlib import Path

import huey
import pytest
from celery import chain
from huey.serializer import JSONSerializer, SignedJSONSerializer, SignedSerializer
from rq import Queue

import unijob
from conftest import ATTACHED
from moving import jobs
from moving.looking import elsewhere, migrate, waiting
from support.hosted import TUNED
from unijob._admin.status import standing
from unijob._matrix import actions
from unijob._matrix.subject import Order
from unijob_huey import HueyAdapter


def adopting(make_site, name):
    tuning = TUNED[name.removeprefix("attached-")]
    if "rq" in name:  # the host's own delays need it
        tuning = tuning | {"flags": ["--with-scheduler"]}
    return make_site(name, app="moving.jobs", tuning=tuning | {"adapter": tuning.get("adapter", {}) | {"adopt": True}})


def send_a_chain(site):
    host = site.host
    if site.backend == "celery":
        chain(host.perform.s("note", "first link", None), host.perform.s("second link", None)).delay()
    elif site.backend == "rq":
        queue = Queue("default", host.connection)
        queue.enqueue(
            actions.perform, "note", "second link", depends_on=queue.enqueue(actions.perform, "note", "first link")
        )
    elif site.backend == "dramatiq":
        actor = host.actors["default", None]
        (actor.message("note", "first link") | actor.message(mark="second link")).run()
    else:
        task = host.tasks["default"]
        host.huey.enqueue(task.s("note", "first link").then(task, mark="second link"))


def send_a_stranger(site):
    host = site.host
    if site.backend == "celery":
        host.app.send_task("stranger")
    elif site.backend == "rq":
        Queue("default", host.connection).enqueue("stranger")
    elif site.backend == "dramatiq":
        host.broker.enqueue(host.coroutine.message().copy(actor_name="stranger"))
    else:
        host.huey.task(name="stranger")(len)()


@pytest.mark.parametrize("name", ATTACHED)
def test_a_job_adopts_queued_and_new_messages_under_its_own_rules(make_site, name):
    site = adopting(make_site, name)
    site.host.send(Order("note", "queued"))
    site.host.send(Order("note", "delayed", delay=1))
    site.start()
    site.wait("queued")
    site.host.send(Order("fail", "fails", attempts=4))
    send_a_chain(site)

    [parked] = site.until(site.parked)
    for mark in ("delayed", "second link", "on_failure"):
        site.wait(mark)
    assert [(run.attempt, run.id) for run in site.entries("fails")] == [(1, parked.id), (2, parked.id)]
    assert {run.name for run in site.entries()} == {"moving.jobs.heir"}
    assert sorted(site.marks()) == ["delayed", "fails", "fails", "first link", "on_failure", "queued", "second link"]


def test_a_celery_pool_that_spawns_its_children_adopts_too(make_site):
    tuning = {"adapter": {"adopt": True}, "conf": {"worker_pool_start_method": "spawn"}}
    site = make_site("attached-celery+redis", app="moving.jobs", tuning=tuning)
    site.host.send(Order("note", "native"))
    site.start()
    assert site.wait("native")[0].name == "moving.jobs.heir"


def test_a_native_call_that_does_not_fit_the_job_is_parked(make_site):
    site = adopting(make_site, "attached-celery+redis")
    site.host.app.send_task("hosts.celery_host.perform", kwargs={"gone": "its value"})
    site.start()
    [parked] = site.until(site.parked)
    assert "hosts.celery_host.perform cannot become a job" in parked.error.message
    assert b"its value" in parked.payload


@pytest.mark.parametrize("name", ATTACHED)
def test_native_messages_are_counted_and_converted_only_with_the_flag(make_site, name):
    site = make_site(name, app="moving.jobs")
    source, target = site.adapter, elsewhere(site)
    due = time.time() + 600
    site.host.send(Order("note", "later", delay=600))
    for mark in "ab":
        site.host.send(Order("note", mark))
    send_a_chain(site)
    send_a_stranger(site)
    staying = 3 if site.backend == "rq" else 2
    site.until(lambda: site.counts().ready + site.counts().delayed == 3 + staying)

    done = migrate(source, target)
    assert (done.moved.total(), done.left.total(), done.complete) == (0, 3 + staying, True)
    done = migrate(source, target, native=True)

    assert (done.moved.total(), done.left.total(), done.complete) == (3, staying, False)
    reasons = {(line.job.rpartition(".")[2] == "stranger", line.reason[:10]) for line in done.left}
    assert reasons == {(True, "no job has"), (False, "it is in a")}
    assert waiting(source) == [None] * staying
    first, second, later = waiting(target)
    assert [json.loads(bytes(each.arguments))[0][:2] for each in (first, second)] == [["note", "a"], ["note", "b"]]
    assert (later.job, round(later.run_at.timestamp() - due, -1)) == ("moving.jobs.heir", 0)


@pytest.mark.parametrize("name", ["attached-celery+redis", "attached-dramatiq+redis", "attached-dramatiq+amqp"])
def test_delayed_tasks_inside_a_worker_are_reported_and_never_called_drained(make_site, name):
    site = make_site(name, app="moving.jobs")
    site.host.send(Order("note", "later", delay=600))
    worker = site.start_idle()
    assert not standing(site.adapter).drained

    if site.counts().running is not None:
        [line] = migrate(site.adapter, elsewhere(site), native=True).left
        assert "workers hold them" in line.reason
    worker.stop()
    assert migrate(site.adapter, elsewhere(site), native=True).moved.total() == 1
    assert standing(site.adapter).drained


def test_a_running_celery_task_that_is_acknowledged_already_is_not_drained(make_site):
    site = make_site("attached-celery+redis")
    site.host.send(Order("gate", "native"))
    site.start()
    site.wait("native")
    site.until(lambda: site.counts().running == 0)
    assert standing(site.adapter).note == "Its workers are running 1 of the host's tasks."


@pytest.mark.parametrize("name", ["attached-rq+redis", "attached-dramatiq+redis", "attached-dramatiq+amqp"])
def test_the_hosts_own_dead_letters_keep_it_from_being_drained_and_ours_do_not(make_site, name):
    site = make_site(name, app="moving.jobs")
    jobs.heir.enqueue("fail", "ours")
    site.host.send(Order("fail", "theirs", timeout=60))  # for which the host turns Dramatiq's retries off
    worker = site.start()
    site.wait("theirs")
    site.until(site.parked)
    worker.stop()
    site.adapter.sweep_parked(lambda parked: True)
    found = standing(site.adapter)
    assert (found.drained, found.note.partition(",")[0]) == (False, "1 of the host's own tasks have failed")


def test_celery_beats_messages_are_adopted(make_site):
    tick = {"task": "hosts.celery_host.perform", "schedule": 0.5, "args": ["note", "tick", None]}
    site = make_site(
        "attached-celery+redis",
        app="moving.jobs",
        tuning={"adapter": {"adopt": True}, "conf": {"beat_schedule": {"tick": tick}}},
    )
    site.start()
    site.launch([sys.executable, "-m", "celery", "-A", site.module, "beat"])
    assert {run.name for run in site.wait("tick", 2)} == {"moving.jobs.heir"}


def test_hueys_periodic_task_keeps_its_schedule_and_is_adopted(make_site):
    site = adopting(make_site, "attached-huey+sqlite")
    (site.folder / "periodic.py").write_text("""
import unijob
from hosts.huey_host import huey
from unijob_contract import journal

huey.periodic_task(lambda now: True, name="tick")(lambda: journal.write_outside("native"))
unijob.job(lambda: journal.write("adopted"), name="periodic.tick")
""")
    site.launch([sys.executable, "-m", "huey.bin.huey_consumer", "periodic.huey"])
    site.until(site.marks)
    assert site.marks()[0] == "adopted"


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": True}, {"serializer": JSONSerializer()}]
    + [{"serializer": signed("secret")} for signed in (SignedSerializer, SignedJSONSerializer)],
)
def test_nothing_is_unpickled_without_the_flag_and_jobs_still_move(make_site, tmp_path, options):
    target = make_site("huey+sqlite").adapter
    host = huey.SqliteHuey(filename=str(tmp_path / "jobs.db"), **options)  # in the very same file
    unijob.configure(source := HueyAdapter(host))
    sent = jobs.heir.enqueue("note", "ours")
    host.storage.enqueue(pickle.dumps(Planted(str(tmp_path / "unpickled"))))

    assert migrate(source, target).left.total() == 1
    assert (waiting(target), Path(tmp_path, "unpickled").exists()) == ([sent], False)
