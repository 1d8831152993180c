"""What attaching adds to the contract: the host's own tasks, its real settings, and `unijob check`."""

import os
import subprocess
import sys

import dramatiq
import pytest
from celery import Celery
from huey import MemoryHuey

import unijob
from conftest import ATTACHED
from support.examples import install
from support.hosted import TUNED
from support.servers import PASSWORD, Redis, free_port
from unijob._matrix.subject import Order
from unijob_celery import CeleryAdapter
from unijob_contract import jobs, journal
from unijob_dramatiq import DramatiqAdapter
from unijob_huey import HueyAdapter

FOUR = ["attached-celery+redis", "attached-rq+redis", "attached-dramatiq+amqp", "attached-huey+sqlite"]


@pytest.mark.parametrize("name", ATTACHED)
def test_jobs_run_beside_the_hosts_tasks_and_can_be_operated(make_site, name):
    site = make_site(name)
    site.host.send(Order("fail", "native", attempts=2))
    good, bad = jobs.note.enqueue("good", secret="hunter2"), jobs.fails.enqueue("bad", secret="hunter2")
    worker = site.start()
    site.until(lambda: site.parked() and len(site.entries("native")) == 2)  # the host's retry is still the host's

    assert [run.id for run in site.entries("good") + site.entries("bad")] == [good.id, bad.id]
    site.until(lambda: f"unijob_contract.jobs.fails[{bad.id}] failed on attempt 1 (parked)" in worker.log)
    assert "hunter2" not in worker.log
    assert site.report("failed", "retry", "--all") == {"retried": [bad.id]}
    assert len(site.wait("bad", 2)) == 2
    assert site.counts().failed == 0


@pytest.mark.parametrize(
    ("name", "tuning", "using", "fix"),
    [
        ("celery+redis", {}, {"priority": 0}, "priority_steps"),
        ("celery+amqp", {}, {"priority": 0}, "task_queue_max_priority"),
        ("celery+amqp", {"conf": {"task_create_missing_queues": False}}, {"queue": "mail"}, "task_queues"),
        ("rq+redis", {}, {"priority": 0}, r"priorities=True"),
        ("dramatiq+redis", {}, {"priority": 0}, "max_priority"),
        ("dramatiq+amqp", {}, {"priority": 0}, r"RabbitmqBroker\(max_priority=9\)"),
        ("huey+redis", {}, {"priority": 0}, "PriorityRedisHuey"),
        ("huey+sqlite", {}, {"queue": "mail"}, "overrides"),
    ],
)
def test_what_the_settings_cannot_honour_is_refused_with_the_fix(make_site, name, tuning, using, fix):
    make_site(f"attached-{name}", tuning=tuning)
    with pytest.raises(unijob.UnsupportedOption, match=fix):
        jobs.note.using(**using).enqueue("refused")


def test_eager_modes_run_inline_for_as_long_as_they_are_on():
    app, huey = Celery(set_as_current=False, broker="filesystem://"), MemoryHuey(immediate=True)
    unijob.configure(CeleryAdapter(app))
    app.conf.task_always_eager = True
    jobs.note.enqueue("eager")
    app.conf.task_always_eager = False
    with pytest.raises(unijob.ConfigurationError, match="need a store"):
        jobs.note.enqueue("memory")

    unijob.configure(HueyAdapter(huey))
    jobs.note.enqueue("immediate")
    huey.immediate = False
    jobs.note.enqueue("queued")
    assert ([entry.mark for entry in journal.read()], huey.pending_count()) == (["eager", "immediate"], 1)


def test_attaching_to_the_wrong_thing():
    for attach in (lambda: CeleryAdapter("app"), lambda: DramatiqAdapter("broker"), lambda: HueyAdapter(None)):
        with pytest.raises(unijob.ConfigurationError, match="and was given a"):
            attach()


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return install("thumbnails", tmp_path_factory.mktemp("thumbnails"))


@pytest.mark.parametrize("name", FOUR)
def test_a_librarys_job_runs_on_a_stock_host_that_never_imports_it(make_site, library, monkeypatch, name):
    monkeypatch.setenv("PYTHONPATH", str(library), prepend=os.pathsep)
    site = make_site(name, tuning={"flags": TUNED[name.removeprefix("attached-")].get("flags", [])}, app=None)
    (site.folder / "large.pgm").write_text("P2 4 2 9  1 2 3 4  5 6 7 8")
    code = f"import {site.module}, thumbnails, pathlib; print(thumbnails.shrink.enqueue(*map(pathlib.Path, ['large.pgm', 'small.pgm'])).queue)"  # noqa: E501
    producer = site.launch([sys.executable, "-c", code])
    assert producer.wait() == 0, producer.log

    site.start(producer.log.strip())
    site.until((site.folder / "small.pgm").exists)
    assert (site.folder / "small.pgm").read_text() == "P2\n2 1\n9\n1 3\n"
    assert site.report("check")["problems"] == []


def test_rq_finds_the_application_by_unijob_app(make_site):
    site = make_site("attached-rq+redis")
    jobs.note.enqueue("found")
    site.launch([site.host.BIN / "rq", "worker", "--burst", "--url", site.url])
    assert site.wait("found")


def test_a_celery_hosts_limits_and_annotations_are_not_ours_but_ours_kill(make_site):
    conf = {
        "task_time_limit": 0.2,
        "task_soft_time_limit": 0.1,
        "task_annotations": {"*": {"acks_late": False, "rate_limit": "1/h"}},
    }
    site = make_site("attached-celery+amqp", tuning={"conf": conf})
    jobs.hogs.enqueue(1)
    jobs.note.enqueue("after")
    jobs.runs_on.enqueue()
    site.start()

    [parked] = site.until(site.parked)
    assert (site.marks()[:2], parked.error.type) == (["hogs", "after"], "JobTimeout")
    assert len(site.entries("hogs")) == 1
    assert [run.attempt for run in site.entries("runs on")] == [1, 2]
    assert site.entries("runs on")[1].alive == []  # the first run's program was killed with it


@pytest.mark.parametrize("name", ["attached-celery+redis", "attached-rq+redis"])
def test_a_job_that_kills_its_process_starts_five_times(make_site, name):
    site = make_site(name, tuning={"conf": {"worker_lost_wait": 0.1}})
    jobs.dies.enqueue("dies")
    site.start()
    [parked] = site.until(site.parked, 100)
    assert (len(site.entries("dies")), parked.error.type) == (5, "JobCrashed")


def test_check_lists_refusals_risks_and_the_workers_command(make_site):
    site = make_site("attached-rq+redis", tuning={})
    report = site.report("check", code=1)

    refused = {problem.partition(":")[0].rpartition(".")[2] for problem in report["problems"]}
    assert refused == {"mail", "per_tenant", "moves"}
    assert all("priorities=True" in problem for problem in report["problems"])
    assert any("pops a job before recording it" in risk for risk in report["risks"])
    assert report["worker"] == ('rq worker --config hosts.rq_host --url "$REDIS_URL" default mail second-tries spare')
    assert "host's own worker" in site.command("worker", code=1).stderr


def test_check_live_finds_an_unread_queue(make_site):
    site = make_site("attached-rq+redis", tuning={}, app=None)
    site.configure(queues=["spare"])
    site.start("default")
    site.until(lambda: "Listening" in site.workers[0].log)

    [unread] = site.report("check", "--live", "--wait", "4", code=1)["problems"][1:]
    assert "No worker answered on the queue spare" in unread
    assert site.parked() == []


@pytest.mark.parametrize("name", ["celery+redis", "celery+amqp", "dramatiq+amqp"])
def test_a_hosts_failover_brokers_are_used(make_site, name):
    site = make_site(f"attached-{name}")
    alive = site.url
    site.url = f"{alive.replace(str(site.server.port), str(free_port()))};{alive}"
    try:
        site.configure()
        jobs.note.enqueue("second node")
        assert site.counts().ready == 1
    finally:
        site.url = alive


@pytest.mark.parametrize("name", [name for name in ATTACHED if "sqlite" not in name])
def test_a_hosts_tls_settings_are_used(make_site, server, monkeypatch, name):
    monkeypatch.setenv("SSL_CERT_FILE", str(server(name.partition("+")[2]).certificates / "ca.pem"))
    site = make_site(name, tls=True)
    jobs.note.enqueue("secure")
    assert site.counts().ready == 1


@pytest.mark.newest  # an older Celery has no such setting
@pytest.mark.parametrize("child_attaches", [True, False])
def test_a_spawned_celery_child_of_an_app_without_tasks_loses_no_job(make_site, child_attaches):
    site = make_site("attached-celery+redis", tuning={})
    (site.folder / "bare.py").write_text(f"""
import os, celery, unijob, unijob_celery, unijob_contract.jobs
app = celery.Celery(broker={site.url!r}, worker_pool_start_method="spawn")
if {child_attaches} or "FORKED_BY_MULTIPROCESSING" not in os.environ:
    unijob.configure(unijob_celery.CeleryAdapter(app))
""")
    jobs.note.enqueue("spawned")
    site.launch([sys.executable, "-m", "celery", "-A", "bare", "worker", "-c", "1", "--without-mingle"], UNIJOB_APP="")
    assert site.until(site.marks if child_attaches else site.parked)


def test_a_hosts_sentinel_is_used(server, make_site, tmp_path):
    master = server("redis")

    class Sentinel(Redis):
        def launch(self, **options):
            (settings := self.folder / "sentinel.conf").write_text(
                f"bind 127.0.0.1\nport {self.port}\ndir {self.folder}\nrequirepass {PASSWORD}\n"
                f"sentinel monitor jobs 127.0.0.1 {master.port} 1\nsentinel auth-pass jobs {PASSWORD}\n"
            )
            return subprocess.Popen([self.program, settings, "--sentinel"], **options)

    options = {"master_name": "jobs", "sentinel_kwargs": {"password": PASSWORD}}
    site = make_site("attached-celery+redis", tuning={"conf": {"broker_transport_options": options}})
    with Sentinel(tmp_path / "sentinel") as sentinel:
        direct, site.url = site.url, sentinel.url.replace("redis", "sentinel", 1).removesuffix("0") + "1"
        try:
            site.configure()
            jobs.note.using(wait=0.2).enqueue("found")
            site.start()
            assert site.wait("found")
        finally:
            site.url = direct


def test_the_command_that_check_prints_names_the_hosts_variable(make_site):
    site = make_site("inline")
    (site.folder / "mine.py").write_text(
        "import huey, unijob, unijob_huey\napp = huey.MemoryHuey()\nunijob.configure(unijob_huey.HueyAdapter(app))"
    )
    assert site.report("check", "-A", "mine.py", code=1)["worker"].startswith("huey_consumer mine.app ")


@pytest.mark.parametrize("name", ["attached-dramatiq+redis", "attached-dramatiq+amqp"])
def test_a_dramatiq_hosts_middleware_sees_a_job_being_sent(make_site, name):
    class Tracing(dramatiq.Middleware):
        def before_enqueue(self, broker, message, delay):
            seen.append(message.args)

    site, seen = make_site(name), []
    site.host.broker.add_middleware(Tracing())
    jobs.note.enqueue("traced")
    assert seen == [("unijob_contract.jobs.note",)]


def test_a_celery_child_is_not_killed_for_its_hooks(make_site):
    site = make_site("attached-celery+redis")
    (site.folder / "slow.py").write_text("""
import time, unijob
from unijob_contract import journal

@unijob.around_perform
def slow(run):
    yield
    time.sleep(3)
    journal.write("hook done")
""")
    jobs.note.using(timeout=0.2).enqueue("run")
    site.launch([*site.host.command(["default"]), "--include", "slow"])
    site.wait("hook done")
    assert (site.marks(), site.parked()) == (["run", "hook done"], [])
