"""`unijob jobs`, `workers`, latency in `status`, and `worker --http`."""

import pickle
import signal
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from conftest import ATTACHED, SET_UPS
from features import jobs as featured_jobs
from features.conftest import HOSTS
from support.servers import free_port
from unijob._admin import failed, workers
from unijob._admin import jobs as listing
from unijob._admin.status import queues_of
from unijob._config.settings import settings
from unijob.adapter import Failure, Parked
from unijob_contract import jobs, journal


@pytest.mark.parametrize("name", [*SET_UPS, *ATTACHED])
def test_waiting_and_parked_jobs_are_paged_and_the_oldest_gives_the_latency(make_site, name, monkeypatch):
    site = make_site(name)
    assert queues_of(site.adapter)["default"].latency == 0
    ranked = {"priority": 7} if site.can.priority else {}
    old = (
        jobs.note.using(**ranked).prepare("old").envelope().replace(enqueued_at=datetime.now(UTC) - timedelta(hours=1))
    )
    site.adapter.send([old])
    ready = [jobs.note.enqueue(n).id for n in range(3)]
    delayed = jobs.fails.using(wait=600).enqueue("later")

    def ids(state, **options):
        return [each.id for each in listing.page({"default": site.adapter}, state, **options).jobs]

    if name.endswith("amqp"):
        assert queues_of(site.adapter)["default"].latency is None
        assert "without taking them" in listing.page({"default": site.adapter}, "ready").unknown[0]
    else:
        assert 3600 <= queues_of(site.adapter)["default"].latency < 3700
        in_order = [*ready, old.id] if ranked else [old.id, *ready]
        assert (ids("ready", most=3), ids("ready", skip=3)) == (in_order[:3], in_order[3:])
        assert (ids("delayed"), ids("delayed", pattern="*.note"), ids("ready", queue="mail")) == ([delayed.id], [], [])

    monkeypatch.setattr(failed, "PAGE", 2)
    parked = [jobs.note.prepare(n).envelope() for n in range(5)]
    for envelope in parked:
        site.adapter.park(Parked.of(envelope, Failure("ValueError", "no")))
    assert [each.id for each in failed.every(site.adapter, failed.Selection())] == [each.id for each in parked]


@pytest.mark.parametrize("name", ["attached-celery+redis", "attached-huey+redis", "attached-huey+sqlite"])
def test_a_hosts_task_that_is_due_later_counts_as_delayed(make_site, name, monkeypatch):
    site = make_site(name)
    for delay in (600, None, 900):
        if site.backend == "celery":
            site.host.perform.apply_async(("note", "own", None), countdown=delay)
        else:
            site.host.tasks["default"]("note", "own", delay=delay)
    monkeypatch.setattr(pickle, "loads", None)
    found = queues_of(site.adapter)["default"]
    assert (found.ready, found.delayed) == (1, 2)


@pytest.mark.parametrize("name", ["rq+redis", *HOSTS])
def test_a_worker_shows_with_its_long_runs_and_its_counts_until_it_stops(featured, name, hasty):
    site = featured(name)
    jobs.note.enqueue("short"), jobs.fails.enqueue("fails")
    held = jobs.held.enqueue("held")
    worker = site.start()
    [seen] = site.until(lambda: [each for each in workers.workers() if each.runs])
    assert ("default" in seen.queues, seen.slots >= 1, seen.stock) == (True, True, name in HOSTS)
    assert [(each.id, each.job) for each in seen.runs] == [(held.id, held.job)]
    site.until(lambda: [sum(each) for each in zip(*workers.throughput(), strict=True)] == [1, 1])
    if name not in HOSTS:
        assert [each["id"] for each in site.report("jobs", "--state", "running")] == [held.id]
        assert [each["runs"][0]["id"] for each in site.report("workers")] == [held.id]

    journal.open_gate()
    site.until(lambda: [each.runs for each in workers.workers()] == [[]])
    worker.kill()
    site.until(lambda: not workers.workers())


def test_blocked_jobs_are_listed(featured):
    site = featured("thread")
    featured_jobs.limited.enqueue("holder", gated=True)
    site.wait("holder")
    blocked = featured_jobs.limited.enqueue("blocked")
    site.until(lambda: [each.id for each in listing.page({}, "blocked").jobs] == [blocked.id])
    journal.open_gate()


def test_failed_list_and_ids_cover_every_backend_and_all_keeps_to_one(make_site):
    site = make_site("huey+sqlite")
    site.configure(backends={"new": f"huey+sqlite:///{site.folder}/new.db"})
    ids = []
    for name in ("new", "new", "default"):
        settings().named(name).park(Parked.of(envelope := jobs.note.prepare(name).envelope(), Failure("OSError", "")))
        ids.append(envelope.id)
    assert [(each["id"], each["backend"]) for each in site.report("failed", "list")] == [
        *zip(ids, ["new", "new", "default"], strict=True)
    ]
    assert site.report("failed", "discard", "--all") == {"discarded": ids[2:]}
    assert site.report("failed", "retry", ids[0]) == {"retried": ids[:1]}
    assert site.report("failed", "show", ids[1])["id"] == ids[1]


def test_probes_and_metrics(make_site):
    site, address = make_site("huey+redis"), f"127.0.0.1:{free_port()}"
    jobs.note.enqueue("runs"), jobs.fails.enqueue("fails"), jobs.held.enqueue("fills the slot")
    worker = site.start("--http", address)
    site.wait("fills the slot")

    def statuses():
        return [
            httpx.get(f"http://{address}/{path}", timeout=30, trust_env=False).status_code for path in ("live", "ready")
        ]

    families = text_string_to_metric_families(httpx.get(f"http://{address}/metrics", trust_env=False).text)
    found = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert found["unijob_runs_total", jobs.note.name, "succeeded", "default"] == 1
    assert found["unijob_runs_total", jobs.fails.name, "parked", "default"] == 1
    assert found["unijob_run_duration_seconds_count", jobs.note.name, "default"] == 1
    assert found["unijob_wait_seconds_sum", jobs.held.name, "default"] > 0
    assert (found["unijob_worker_slots",], statuses()) == (1, [200, 200])
    assert "cannot listen" in site.command("worker", "--http", address, code=1).stderr

    with site.server.stopped():
        assert statuses() == [200, 503]
    site.until(lambda: statuses() == [200, 200])
    worker.process.send_signal(signal.SIGTERM)
    site.until(lambda: statuses() == [200, 503])
