"""Bridged Dramatiq actors on real workers, and their way onto the bridge and back."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import dramatiq
import pytest
from dramatiq.errors import ConnectionClosed
from dramatiq.results import ResultFailure, ResultMissing

import unijob
from bridge import dramatiq_shop
from support.servers import free_port
from unijob_contract import journal
from unijob_contract.deployment import Deployment
from unijob_dramatiq import DramatiqAdapter

MOVING = """
import json, os, unijob, unijob_dramatiq
from bridge.dramatiq_shop import broker

given = json.loads(os.environ["TEST_OPTIONS"])
unijob.configure(unijob_dramatiq.DramatiqAdapter(broker), backends={"new": os.environ["UNIJOB_URL"]}, **given)
"""

DJANGO = {
    "settings.py": """
import os

SECRET_KEY = "test"
INSTALLED_APPS = ["unijob.contrib.django", "django_dramatiq", "store"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}}
DRAMATIQ_AUTODISCOVER_MODULES = ["actors"]
DRAMATIQ_BROKER = {
    "BROKER": "dramatiq.brokers.redis.RedisBroker",
    "OPTIONS": {"url": os.environ["OLD_BROKER"]},
    "MIDDLEWARE": ["django_dramatiq.middleware.DbConnectionsMiddleware", "django_dramatiq.middleware.AdminMiddleware"],
}
UNIJOB = {"backend": "huey+sqlite:///jobs.db", "bridge": "django_dramatiq", "outbox": False}
""",
    "store/__init__.py": "",
    "store/actors.py": """
import dramatiq

@dramatiq.actor(queue_name="sums")
def divide(x):
    1 / x
""",
    "send.py": """
import subprocess, sys, django
django.setup()
from django.core.management import call_command
from django_dramatiq.models import Task
from store import actors

call_command("migrate", verbosity=0)
messages = [actors.divide.send(1), actors.divide.send(0)]
print(*[Task.tasks.get(id=each.message_id).status for each in messages])
subprocess.run([sys.executable, "-m", "django", "unijob", "worker", "--burst", "-c", "1"], check=True)
print(*[Task.tasks.get(id=each.message_id).status for each in messages])
""",
}


def result_of(site, message):
    """Dramatiq's own wait would outlast the timeout of its Redis client."""

    def look():
        with suppress(ResultMissing):
            return message.get_result()

    return site.until(look)


@pytest.fixture
def make_shop(server, monkeypatch, own_hooks):
    """By default, nothing listens at the old broker's address."""
    monkeypatch.setattr(dramatiq.broker, "global_broker", None)

    def make(**options):
        results = server("redis").url.removesuffix("/0") + "/3"
        options = {"url": f"redis://127.0.0.1:{free_port()}", "results": results, **options}
        monkeypatch.setenv("TEST_DRAMATIQ_SHOP", json.dumps(options))
        return dramatiq_shop.make(**options)

    return make


def test_a_worker_does_what_dramatiqs_did(make_site, make_shop):
    site, shop = make_site("huey+sqlite", app="bridge.dramatiq_shop"), make_shop()
    worker = site.start("-c", "1")
    assert result_of(site, shop.waits.send("async")) == "async"
    with pytest.raises(ResultFailure, match="TimeLimitExceeded"):
        result_of(site, shop.spins.send_with_options(args=["limited"], time_limit=100, on_failure=shop.failed))

    cancelled = shop.spins.send_with_options(args=["cancelled"], max_retries=5, on_failure=shop.failed)
    site.wait("cancelled")
    unijob.cancel(cancelled.message_id)
    with pytest.raises(ResultFailure, match="JobCancelled"):
        result_of(site, cancelled)
    assert [entry.error for entry in site.wait("on_failure", 2)] == ["TimeLimitExceeded", "JobCancelled"]

    shop.spins.send_with_options(args=["until the stop"], notify_shutdown=True)
    site.wait("until the stop")
    worker.stop()
    assert site.marks()[0] == "process_boot"
    assert site.marks()[-2:] == ["notified", "worker_shutdown"]
    booted = [entry.pid for entry in site.entries("process_boot")]  # a cancel replaces the process
    assert len(booted) == len(set(booted))
    assert site.marks().count("cancelled") == 1
    assert [each.error.type for each in site.parked()] == ["TimeLimitExceeded"]


def test_a_killed_actor_runs_again_until_it_is_parked_and_the_middleware_hears_of_that(make_site, make_shop, hasty):
    site, shop = make_site("huey+sqlite", app="bridge.dramatiq_shop"), make_shop()
    message = shop.dies.send_with_options(max_retries=5, on_failure=shop.failed)
    site.start("-c", "1")
    with pytest.raises(ResultFailure, match="never ended"):
        result_of(site, message)

    assert [entry.id for entry in site.wait("on_failure")] == [message.message_id]
    assert [each.error.type for each in site.until(site.parked)] == ["JobCrashed"]
    assert site.marks().count("dies") == 5


def test_a_retry_and_a_next_link_outlast_an_outage(make_site, make_shop):
    site, shop = make_site("celery+redis", app="bridge.dramatiq_shop"), make_shop(results=None)
    shop.flaky.send(1, gate=True)
    (shop.gated.message("first") | shop.note.message_with_options(args=["next link"], pipe_ignore=True)).run()
    worker = site.start("-c", "2")
    site.wait("flaky")
    site.wait("first")
    with site.server.stopped():
        with pytest.raises(ConnectionClosed):
            shop.add.send(1, 2)
        journal.open_gate()
        site.until(lambda: worker.log.count("is tried again") >= 4)

    site.wait("next link")
    assert [entry.retries for entry in site.wait("flaky", 2)] == [0, 1]
    assert site.marks().count("first") == 1


class Move(Deployment):
    """`url` is the new backend's, and the default one is the host's own broker."""

    remote = True

    def __init__(self, url, folder, shop):
        self.shop, self.own = shop, DramatiqAdapter(shop.broker)
        (folder / "moving_shop.py").write_text(MOVING)
        super().__init__(url, folder)

    def configure(self, overrides=None):
        self.options = {"store": f"sqlite:///{self.folder}/store.db", "overrides": overrides}
        unijob.configure(self.own, backends={"new": self.url}, **self.options)

    def environment(self, **more):
        return super().environment(UNIJOB_APP="moving_shop", **more)

    def migrate(self, source, target):
        return self.report("migrate", "--from", source, "--to", target, "--native")


@pytest.fixture(params=["redis", "amqp"])
def move(request, server, make_shop, tmp_path):
    url = server("amqp").url if request.param == "amqp" else server("redis").url.removesuffix("/0") + "/3"
    site = Move(f"huey+sqlite:///{tmp_path}/jobs.db", tmp_path, make_shop(url=url, queue=f"shop-{os.urandom(4).hex()}"))
    yield site
    site.close()
    site.shop.broker.close()


def test_a_pipeline_that_is_half_done_moves_whole_and_comes_back(move):
    shop = move.shop
    token = dramatiq_shop.tenant.set("acme")
    links = [shop.add.message(1, 2), shop.add.message(4), shop.add.message(8), shop.note.message()]
    piped = dramatiq.pipeline(links)
    shop.broker.emit_after("process_message", dramatiq.MessageProxy(piped.messages[0]), result=3)  # as its worker does
    shop.note.send_with_options(args=["delayed"], delay=1)
    dramatiq_shop.tenant.reset(token)
    move.configure({"add": {"backend": "new"}})
    move.migrate("default", "new")

    move.drain("--backend", "new", "-c", "1")
    assert piped.messages[2].get_result() == 15
    assert [entry.tenant for entry in move.entries("delayed")] == ["acme"]
    assert 15 not in move.marks()  # its last link is routed natively, where no worker is up yet

    back = (shop.add.message(10, 20) | shop.note.message()).run(delay=1)
    move.configure()
    move.migrate("new", "default")
    move.launch([sys.executable, "-m", "dramatiq", "moving_shop:broker", "-p", "1", "-t", "1", "-Q", shop.queue])
    assert (result_of(move, piped), result_of(move, back)) == (15, 30)
    assert [entry.tenant for entry in move.entries(15) + move.entries(30)] == ["acme", None]


@pytest.mark.newest  # the oldest environment has no django-dramatiq
def test_django_dramatiq_needs_only_its_settings_changed(tmp_path):
    (tmp_path / "store").mkdir()
    for name, text in DJANGO.items():
        (tmp_path / name).write_text(text)
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "settings", "OLD_BROKER": f"redis://127.0.0.1:{free_port()}"}
    done = subprocess.run(
        [sys.executable, "send.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    assert done.stdout.splitlines() == ["enqueued enqueued", "done failed"], done.stderr
