"""The promises on a host's stock settings and usual worker command."""

import os
import signal
import sys
import time
from importlib import metadata

import pytest
from celery import signals
from huey import MemoryHuey

import unijob
from unijob._matrix.subject import Order
from unijob_contract import jobs, journal
from unijob_huey import HueyAdapter


def test_rq_needs_no_scheduler_and_leaves_the_hosts_scheduled_jobs_alone(make_site):
    site = make_site("attached-rq+redis", tuning={})
    site.host.send(Order("note", "native", delay=0.1))
    jobs.ruled.using(wait=1).enqueue("retried", ["OSError"])
    site.start("default")

    site.wait("retried", 2)
    assert (site.marks(), site.host.Queue("default", connection=site.host.connection).scheduled_job_registry.count) == (
        ["retried"] * 2,
        1,
    )


@pytest.mark.parametrize(("broker", "how"), [("sqlite", signal.SIGKILL), ("redis", signal.SIGTERM)])
def test_a_stock_huey_that_is_ended_loses_no_running_job(hasty, make_site, broker, how):
    site = make_site(f"attached-huey+{broker}", tuning={})
    jobs.held.enqueue("held")
    doomed = site.start()
    site.wait("held")
    os.killpg(doomed.process.pid, how)
    doomed.wait()
    site.start()

    site.wait("held", 2)
    journal.open_gate()
    site.wait("held done")
    site.until(lambda: not site.counts().running)


def test_huey_keeps_delays_across_zones_and_parked_jobs_through_a_flush(make_site):
    site = make_site("attached-huey+sqlite")
    bad, sent = jobs.fails.enqueue("bad"), time.time()
    jobs.note.using(wait=4).enqueue("delayed")
    west = site.start(TZ="America/Los_Angeles")
    site.until(site.parked)
    west.stop()
    site.host.huey.storage.flush_results()
    site.start(TZ="Asia/Tokyo")

    assert site.wait("delayed")[0].at >= sent + 4
    assert [each.id for each in site.parked()] == [bad.id]


def test_the_threads_of_a_worker_share_one_loop_that_no_plain_hook_blocks(make_site):
    site = make_site("attached-huey+sqlite", tuning={"flags": ["-w", "3", "-m", "0.1"]})
    (site.folder / "looping.py").write_text("""
import asyncio, unijob
from hosts.huey_host import huey
from unijob_contract import journal

meeting = asyncio.Barrier(2)  # it belongs to the loop that first waits on it

@unijob.job
async def meets():
    await meeting.wait()
    journal.write("met")

@unijob.job(timeout=1, discard_on=unijob.JobTimeout)
async def hooked():
    await asyncio.sleep(60)

@hooked.around_perform
def blocks(run):
    journal.write("blocking")
    journal.pass_gate()
    yield

@hooked.on_failure
def ended(run, error):
    journal.write("timed out")
""")

    def send(*names):
        code = "import looping; " + "; ".join(f"looping.{name}.enqueue()" for name in names)
        assert site.launch([sys.executable, "-c", code]).wait() == 0

    send("hooked", "meets", "meets", "meets")
    site.launch([site.host.BIN / "huey_consumer", "looping.huey", "-w", "3", "-m", "0.1"])
    site.wait("met", 2), site.wait("blocking")
    journal.open_gate()
    site.wait("timed out")
    send("meets")  # the timeout has left the one that was waiting alone
    site.wait("met", 4)
    assert site.parked() == []


def test_an_adopted_task_keeps_its_rate_limit(make_site):
    conf = {"task_annotations": {"hosts.celery_host.perform": {"rate_limit": "2/s"}}}
    site = make_site("attached-celery+redis", tuning={"conf": conf, "adapter": {"adopt": True}})
    (site.folder / "adopting.py").write_text("""
import unijob
from unijob_contract import journal

@unijob.job(name="hosts.celery_host.perform")
def perform(action, mark, attempts):
    journal.write("adopted")
""")
    for _ in range(5):
        site.host.send(Order("note", "native"))
    site.launch([*site.host.command(["default"]), "--include", "adopting", "--without-mingle"])
    runs = site.wait("adopted", 5)
    assert runs[-1].at - runs[1].at > 1


def test_a_gevent_pool_stops_a_job_that_waits_past_its_timeout(make_site):
    site = make_site("attached-celery+redis", tuning={"flags": ["-P", "gevent"]})
    jobs.stalls.enqueue("sleep")
    jobs.note.using(timeout=30).enqueue("in time")
    site.start()

    assert 0.4 <= site.wait("sleep")[0].took < 5
    assert (len(site.wait("in time")), site.parked()) == (1, [])


@pytest.mark.parametrize("name", ["attached-celery+redis", "attached-celery+amqp"])
def test_celerys_signals_stand_around_the_publish_and_their_headers_outlast_a_delay(make_site, name):
    def before(headers, **details):
        headers["trace"] = "from the sender"
        waiting.append(site.counts().ready)

    def after(**details):
        waiting.append(site.counts().ready)

    site, waiting = make_site(name), []
    (site.folder / "tracing.py").write_text("""
from celery import signals
from unijob_contract import journal

@signals.task_prerun.connect
def note(task, **details):
    journal.write_outside("prerun", trace=task.request.get("trace"))
""")
    signals.before_task_publish.connect(before), signals.after_task_publish.connect(after)
    try:
        jobs.note.enqueue("now")
        jobs.note.using(wait=1).enqueue("later")
    finally:
        signals.before_task_publish.disconnect(before), signals.after_task_publish.disconnect(after)
    assert waiting[:2] == [0, 1]
    site.launch([*site.host.command(["default"]), "--include", "tracing", "--without-mingle"])
    site.wait("later")
    assert [run.trace for run in site.entries("prerun")] == ["from the sender"] * 2


def test_a_backend_that_is_too_old_is_refused_with_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(metadata, "version", lambda package: "2.4.5")
    with pytest.raises(unijob.ConfigurationError, match=r'2\.4\.5 is installed. Run: pip install "huey>=2\.5"'):
        HueyAdapter(MemoryHuey())
    unijob.configure(f"huey+sqlite:///{tmp_path}/jobs.db")  # which does not use Huey itself


@pytest.mark.parametrize(
    ("name", "absent"), [("dramatiq+redis", "pika,amqp"), ("dramatiq+amqp", "redis"), ("huey+sqlite", "redis,amqp")]
)
def test_attaching_needs_only_the_client_of_the_hosts_broker(make_site, name, absent):
    site = make_site(f"attached-{name}")
    host = {
        "dramatiq+redis": f"import_module('dramatiq.brokers.redis').RedisBroker(url={site.url!r})",
        "dramatiq+amqp": f"import_module('dramatiq.brokers.rabbitmq').RabbitmqBroker(url={site.url!r}, max_priority=9)",
        "huey+sqlite": "import_module('huey').SqliteHuey('default', filename='huey.db')",
    }[name]
    backend = name.partition("+")[0]
    code = f"""
import sys
from importlib import import_module
sys.modules.update(dict.fromkeys({absent!r}.split(",") + ["sqlalchemy"]))
import unijob, unijob_{backend}
unijob.configure(unijob_{backend}.{backend.title()}Adapter({host}))
unijob.job(lambda: None, name="a").using(wait=60).enqueue()
unijob.job(lambda: None, name="b").enqueue()
"""
    producer = site.launch([sys.executable, "-c", code])
    assert producer.wait() == 0, producer.log
    assert site.counts().ready == 1


def test_a_library_that_cannot_be_imported_stops_no_worker(make_site, monkeypatch, tmp_path):
    (found := tmp_path / "site/broken-1.0.dist-info").mkdir(parents=True)
    (found / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (found / "entry_points.txt").write_text("[unijob.jobs]\nbroken = no_such_module\n")
    monkeypatch.setenv("PYTHONPATH", str(found.parent), prepend=os.pathsep)
    site = make_site("attached-huey+sqlite")
    jobs.note.enqueue("runs")
    site.start()

    site.wait("runs")
    assert any("no_such_module cannot be loaded" in line for line in site.report("check", code=1)["problems"])


def test_check_live_finds_a_worker_that_would_not_run_the_jobs_and_a_schedule_that_nobody_runs(make_site):
    site = make_site("attached-huey+sqlite", app=None)
    (site.folder / "newer.py").write_text("""
import unijob, hosts.huey_host
unijob.schedule("nightly", unijob.job(lambda: None, name="nightly").prepare(), cron="0 3 * * *")
""")
    site.start()
    problems = " ".join(site.report("check", "--live", "-A", "newer", code=1)["problems"])
    assert "it has not loaded nightly" in problems
    assert "Nobody runs the schedule nightly" in problems
