"""Bridged Celery tasks on real workers, while nothing listens at the old broker's address."""

import json
import signal

import pytest
from celery import chord
from celery.exceptions import TimeLimitExceeded, WorkerLostError
from cryptography.fernet import Fernet
from kombu.exceptions import OperationalError

import unijob
from bridge import celery_shop
from support.servers import free_port
from unijob_contract import journal


@pytest.fixture
def bridged(request, make_site, server, monkeypatch, own_hooks):
    def make(name, **conf):
        site = make_site(name, app="bridge.celery_shop")
        results = server("redis").url.removesuffix("/0") + "/3"
        conf = {"broker_url": f"redis://127.0.0.1:{free_port()}", "result_backend": results, **conf}
        monkeypatch.setenv("TEST_CELERY_SHOP", json.dumps(conf))
        shop = celery_shop.make(**conf)
        request.addfinalizer(lambda: celery_shop.unsubscribe(shop.app))
        return site, shop

    return make


def test_a_worker_does_what_celerys_did(bridged):
    site, shop = bridged("huey+sqlite", task_routes={"size": {"queue": "files"}})
    worker = site.start()
    assert shop.size.delay("x" * 5_000_000).get(40) == 5_000_000
    assert chord([shop.add.s(1, 2), shop.add.s(3, 4)], shop.note.s()).delay().get(40) == [3, 7]
    assert shop.slow.delay(False).get(40) == "cleaned up"
    with pytest.raises(TimeLimitExceeded):
        shop.slow.delay(True).get(40)

    running = shop.gated.delay("running")
    site.wait("running")
    site.until(lambda: any(shop.app.control.inspect().active().values()))
    [active] = shop.app.control.inspect().active().values()
    assert [(each["id"], each["name"]) for each in active] == [(running.id, "gated")]
    assert [list(each.values()) for each in shop.app.control.ping()] == [[{"ok": "pong"}]]

    running.revoke()
    worker.process.send_signal(signal.SIGTERM)
    site.until(lambda: "once the running jobs have finished" in worker.log)
    journal.open_gate()
    assert running.get(40) == "running"
    assert worker.wait() == 0
    assert site.marks()[:4] == ["worker_init", "worker_ready", "worker_init", "worker_process_init"]
    assert site.marks()[-2:] == ["worker_process_shutdown", "worker_shutdown"]
    assert [each.error.type for each in site.parked()] == ["JobTimeout"]
    assert "cleaned up" not in worker.log


def test_a_chord_hears_of_a_revoked_an_expired_and_a_killed_member(bridged):
    site, shop = bridged("rq+redis")
    members = [
        shop.note.s("revoked it"),
        shop.note.s("expired").set(expires=0.001),
        shop.dies.s(),
        shop.gated.s("stopped"),
    ]
    result = chord(members, shop.note.s().on_error(shop.errback.s())).delay()
    revoked, expired, killed, stopped = result.parent.results
    revoked.revoke()
    site.start()
    site.wait("stopped")
    stopped.revoke(terminate=True)

    assert [entry.error for entry in site.wait("errback")] == ["ChordError"]
    assert site.until(lambda: result.state == "FAILURE")
    told = {entry.id: entry.how for entry in site.wait("revoked", 3)}
    assert told == {revoked.id: [False, False], expired.id: [False, True], stopped.id: [True, False]}
    assert isinstance(killed.result, WorkerLostError)
    assert site.marks().count("dies") == 1

    refused = site.command("failed", "retry", killed.id, code=1)
    assert "its chord has counted it" in refused.stderr


@pytest.mark.parametrize("name", ["dramatiq+amqp", "attached-dramatiq+amqp"])
def test_after_a_kill_only_a_task_with_late_acks_starts_again(bridged, hasty, name):
    site, shop = bridged(name)
    attached = name.startswith("attached")
    if attached:
        with pytest.raises(unijob.UnsupportedOption, match="must never start twice"):
            shop.gated.delay("refused")
        site.configure(store=f"sqlite:///{site.folder}/store.db")
    once, late = shop.gated.delay("once"), shop.gated_late.delay("late")
    worker = site.launch(site.host.command(["default"], 2)) if attached else site.start("-t", "2")
    site.wait("once")
    site.wait("late")
    worker.kill()
    journal.open_gate()
    site.start()

    assert late.get(40) is True  # it knows that it was redelivered
    [parked] = site.until(site.parked)
    assert (parked.id, parked.error.type, once.state) == (once.id, "JobCrashed", "FAILURE")
    assert site.marks().count("once") == 1

    site.command("failed", "retry", "--all")
    site.until(lambda: shop.app.AsyncResult(once.id).result == "once")


def test_a_task_that_the_grace_cuts_off_is_parked_and_a_process_retires_as_it_did(bridged):
    site, shop = bridged("huey+sqlite", worker_max_tasks_per_child=1)
    shop.note.delay("before")
    result = shop.gated.delay("cut off")
    worker = site.start("--grace", "0")
    assert site.wait("cut off")[0].pid != site.wait("before")[0].pid  # the host's setting is the flag's default
    worker.stop()
    assert result.state == "FAILURE"
    assert [each.error.type for each in site.parked()] == ["JobCrashed"]


def test_a_retry_and_a_next_link_outlast_an_outage(bridged, tmp_path):
    site, shop = bridged("huey+redis", result_backend=None)
    shop.polls.delay(gate="gate")
    (shop.gated.s("first") | shop.note.si("next link")).delay()
    worker = site.start("-c", "2")
    site.wait("polls")
    site.wait("first")
    with site.server.stopped():
        with pytest.raises(OperationalError):
            shop.add.delay(1, 2)
        journal.open_gate()
        site.until(lambda: worker.log.count("is tried again") >= 4)

    site.wait("next link")
    assert [entry.retries for entry in site.wait("polls", 2)] == [0, 1]
    assert site.marks().count("first") == 1


@pytest.mark.parametrize("name", ["attached-rq+redis", "attached-huey+sqlite"])
def test_an_encrypted_task_runs_on_another_hosts_stock_worker(bridged, name):
    site, shop = bridged(name)
    site.configure(keys=[Fernet.generate_key().decode()], store=f"sqlite:///{site.folder}/store.db")
    retried = (shop.flaky.s(1) | shop.add.s(2)).delay()
    failed = shop.raises.delay("OSError")
    site.start()

    assert retried.get(40) == 3
    [parked] = site.until(site.parked)
    assert (parked.id, failed.state) == (failed.id, "FAILURE")
    assert unijob.Envelope.loads(parked.payload).sealed
    assert "argsrepr" not in str(parked.payload)
    assert "worker_process_init" in site.marks()
