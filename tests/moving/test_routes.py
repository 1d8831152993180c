import json

import pytest

import unijob
from conftest import ON_RABBITMQ
from moving.looking import elsewhere, waiting
from support.servers import free_port
from unijob._admin.status import standing
from unijob._config.settings import settings
from unijob.adapter import JobFailed, deliver
from unijob.testing import JobQueue
from unijob_contract import jobs, journal


@pytest.fixture
def site(make_site):
    site = make_site("huey+sqlite")
    site.new = elsewhere(site)
    return site


def test_a_function_is_asked_at_every_send_and_in_bulk(site):
    answers = iter(["new", "default", "new", "new"])
    site.configure(backends={"new": site.new.name}, overrides={"*": {"backend": lambda envelope: next(answers)}})
    jobs.note.enqueue(0)
    unijob.enqueue_all(jobs.note.prepare(n) for n in (1, 2, 3))
    assert [[bytes(each.arguments)[2] - 48 for each in waiting(at)] for at in (site.adapter, site.new)] == [
        [1],
        [0, 2, 3],
    ]


def test_retries_children_and_revived_jobs_follow_the_route(site):
    for prepared in (jobs.mutates.prepare([]), jobs.parent.prepare("child"), jobs.fails.prepare("parked")):
        unijob.enqueue_all([prepared])
    site.configure(backends={"new": site.new.name}, overrides={"*": {"backend": "new"}})
    site.drain()
    assert site.report("status")["backends"]["default"]["drained"] is False
    site.command("failed", "retry", "--all")

    found = site.report("status")["backends"]
    assert {name: (each["drained"], each["queues"]["default"]["ready"]) for name, each in found.items()} == {
        "default": (True, 0),
        "new": (False, 3),
    }
    site.drain("--backend", "new")
    assert sorted(site.marks()) == ["child", "mutates", "mutates", "parked", "parked"]


@pytest.mark.parametrize("route", ["lacking", "down", "inline", lambda envelope: 1 / 0, lambda envelope: "unheard of"])
def test_a_retry_that_the_new_backend_does_not_take_stays(make_site, site, route):
    lacking = make_site("attached-huey+sqlite").adapter
    backends = {"lacking": lacking, "down": f"rq+redis://127.0.0.1:{free_port()}", "inline": "inline://"}
    site.configure(backends=backends, overrides={"*": {"backend": route}})
    with pytest.raises(JobFailed):
        deliver(site.adapter, jobs.moves.prepare("moves", ["OSError"]).envelope().dumps(), "default")
    assert [(each.attempt, each.queue) for each in waiting(site.adapter)] == [(2, "second-tries")]


def test_a_backend_that_is_not_configured_is_refused(site):
    with pytest.raises(unijob.ConfigurationError, match="Did you mean 'new'"):
        site.configure(backends={"new": site.new.name}, overrides={"*": {"backend": "nwe"}})
    site.configure(overrides={"*": {"backend": lambda envelope: None}})
    with pytest.raises(unijob.ConfigurationError, match=r"jobs\.note: No backend is named 'None'"):
        jobs.note.enqueue(1)


def test_a_tests_queue_holds_the_jobs_of_every_backend(site):
    site.configure(backends={"new": site.new.name}, overrides={"*": {"backend": "new"}})
    with JobQueue() as job_queue:
        jobs.note.enqueue(1)
        job_queue.assert_enqueued(jobs.note, 1)
    assert waiting(settings().named("new")) == []


def test_status_shows_the_backends_that_answer(site):
    site.configure(backends={"down": f"rq+redis://127.0.0.1:{free_port()}"})
    done = site.command("status", code=1)
    assert ("\nDrained." in done.stdout, "Cannot tell" in done.stdout, "did not answer: down" in done.stderr) == (
        True,
    ) * 3


@pytest.mark.parametrize("name", ["dramatiq+amqp", "attached-celery+amqp", "attached-dramatiq+amqp"])
def test_rabbitmq_is_not_called_drained_while_a_worker_may_hold_a_job(make_site, name):
    site = make_site(name)
    jobs.until_stopping.enqueue()
    jobs.held.enqueue("held")
    worker = site.start("-c", "2") if name in ON_RABBITMQ else site.launch(site.host.command(["default"], 2))
    site.wait("held")
    assert "Stop them, and ask again" in standing(site.adapter).note

    worker.process.terminate()
    site.wait("stopping")
    assert [standing(site.adapter).drained for _ in range(10)] == [None] * 10
    journal.open_gate()
    worker.wait()
    assert site.until(lambda: standing(site.adapter).drained)


def test_check_against_says_what_would_change_job_by_job(make_site, site):
    host = make_site("attached-huey+redis", tuning={})
    host.configure(queues=["*"], overrides={"*.mail": {"optional": ["priority", "queue"]}})
    app = f"{host.module},unijob_contract.jobs"

    found = json.loads(host.command("check", "--against", site.url, "--json", UNIJOB_APP=app).stdout)["jobs"]
    assert found["unijob_contract.jobs.mail"]["changes"] == [
        f"Its {each} would take effect." for each in ("queue", "priority")
    ]
    assert "kills a job that runs on" in found["unijob_contract.jobs.stalls"]["changes"][0]

    (site.folder / "both.py").write_text(
        f"import unijob, {host.module}\nfrom unijob._config.settings import settings as s\n"
        f"unijob.configure({site.url!r}, backends={{'huey': s().adapter}}, overrides=s().overrides)"
    )
    back = host.command("check", "-A", "both", "--against", "huey", code=1).stdout
    assert "jobs.mail: It would run without its queue, which is optional." in back
    assert "jobs.note: using(priority=...) would be refused." in back
    assert "jobs.per_tenant: It would be refused" in back
