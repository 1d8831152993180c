"""What the backends' own tools see."""

import threading
from contextlib import contextmanager

import pytest
import rq
import rq.cli
from celery import Celery
from celery.events.state import State
from click.testing import CliRunner
from rq.serializers import JSONSerializer

from unijob_contract import jobs, journal


@contextmanager
def celerys_events(site):
    events = []
    with Celery(broker=site.server.url, set_as_current=False) as monitor, monitor.connection() as connection:
        receiver = monitor.events.Receiver(connection, handlers={"*": events.append})
        thread = threading.Thread(target=receiver.capture, kwargs={"wakeup": False})
        thread.start()
        try:
            yield events
        finally:
            receiver.should_stop = True
            thread.join()


@pytest.mark.parametrize("name", ["celery+redis", "celery+amqp"])
def test_celerys_events_have_real_names_and_failures_but_no_arguments(make_site, name):
    site = make_site(name)
    with celerys_events(site) as events:
        worker = site.start()
        site.until(lambda: events)
        good, bad = jobs.note.enqueue("good", secret="hunter2"), jobs.fails.enqueue("bad", secret="hunter2")
        site.until(lambda: any(event["type"] == "task-failed" for event in events))
        worker.stop()
        site.until(lambda: any(event["type"] == "worker-offline" for event in events))

    state = State()  # what Flower and `celery events` show
    for event in events:
        state.event(event)
    assert (state.tasks[good.id].state, state.tasks[bad.id].state) == ("SUCCESS", "FAILURE")
    assert state.tasks[bad.id].exception.startswith("ValueError(")
    assert "run 1 went wrong" in state.tasks[bad.id].traceback
    assert state.tasks[good.id].worker.processed == 2
    seen = {(event["type"], event.get("uuid"), event.get("name")) for event in events}
    assert seen >= {
        ("task-received", good.id, "unijob_contract.jobs.note"),
        ("task-succeeded", good.id, None),
        ("task-received", bad.id, "unijob_contract.jobs.fails"),
        ("task-failed", bad.id, None),
    }
    assert "hunter2" not in str(events)


@pytest.mark.newest  # the restart is slow, and nothing in it depends on the version
@pytest.mark.parametrize("name", ["celery+redis", "celery+amqp"])
def test_celerys_events_go_on_after_the_broker_restarts(make_site, name):
    site = make_site(name)
    site.start_idle()
    site.server.stop()
    site.server.start()
    with celerys_events(site) as events:
        site.until(lambda: events)
        sent = jobs.note.enqueue("after")
        site.until(lambda: ("task-succeeded", sent.id) in {(each["type"], each.get("uuid")) for each in events})


def test_a_hosts_celery_settings_in_the_environment_are_not_ours(make_site, monkeypatch):
    for name in ("CELERY_BROKER_URL", "CELERY_RESULT_BACKEND", "CELERY_LOADER", "CELERY_CONFIG_MODULE"):
        monkeypatch.setenv(name, "nonsense")
    site = make_site("celery+amqp")
    jobs.note.enqueue("ours")
    site.drain()
    assert site.marks() == ["ours"]


def test_rq_shows_waiting_and_parked_jobs_and_its_requeue_retries_one(make_site):
    site = make_site("rq+redis")
    name = f"{site.adapter.namespace}:default:5"
    queue = rq.Queue(name, connection=site.server.client(), serializer=JSONSerializer)
    sent = jobs.fails.enqueue("bad", secret="hunter2")
    assert [(job.func_name, list(job.args), job.kwargs) for job in queue.jobs] == [
        ("unijob_contract.jobs.fails", [], {})
    ]

    site.drain()
    [failed] = [queue.fetch_job(id) for id in queue.failed_job_registry.get_job_ids()]
    assert (failed.description, failed.is_failed) == ("unijob_contract.jobs.fails", True)
    assert "ValueError: run 1 went wrong" in failed.latest_result().exc_string

    failed.requeue()
    site.drain()
    assert [run.id for run in site.entries()] == [sent.id] * 2
    assert (site.parked(), queue.failed_job_registry.count) == ([], 0)


def test_rq_info_shows_a_worker_with_its_job_and_its_counts_until_it_stops(make_site):
    site = make_site("rq+redis")
    name = f"{site.adapter.namespace}:default:5"

    def info():
        return CliRunner().invoke(rq.cli.info, ["--url", site.server.url, "--raw", name], catch_exceptions=False).output

    jobs.note.enqueue("good"), jobs.fails.enqueue("bad"), jobs.held.enqueue("held"), jobs.note.enqueue("waits")
    worker = site.start()
    site.wait("held")
    site.until(lambda: "jobs: 1 finished, 1 failed" in info())
    site.until(lambda: f"queue {name} 1, 1 executing, 0 finished, 1 failed" in info())
    assert " busy " in info()

    journal.open_gate()
    worker.stop()
    assert "0 executing" in info()
    assert "worker " not in info()


def test_rq_imports_nothing_that_a_message_names(make_site):
    site = make_site("rq+redis")
    (site.folder / "planted.py").write_text("open('imported', 'w')")
    jobs.note.enqueue("runs")
    [id] = site.adapter.format.rq_queue("default", 5).job_ids
    site.adapter.client.hset(
        f"rq:job:{id}", mapping={"success_callback_name": "planted.f", "data": '["planted.f", null, [], {}]'}
    )
    site.drain()
    assert (site.marks(), (site.folder / "imported").exists()) == (["runs"], False)


@pytest.mark.parametrize("name", ["celery+redis", "rq+redis", "dramatiq+redis", "huey+sqlite"])
def test_a_parked_job_is_one_error_in_the_log_and_one_that_a_stop_gives_back_is_none(make_site, name):
    site = make_site(name)
    bad, held = jobs.fails.enqueue("bad"), jobs.held.enqueue("held")
    worker = site.start("--grace", "0")
    site.wait("held")
    worker.stop()

    [error] = [line for line in worker.log.splitlines() if " ERROR " in line]
    assert f"unijob: unijob_contract.jobs.fails[{bad.id}] failed on attempt 1 (parked)" in error
    assert f"WARNING unijob: unijob_contract.jobs.held[{held.id}] was cut off" in worker.log
    assert "\nTraceback" not in worker.log
