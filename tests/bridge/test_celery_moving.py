"""The way onto the bridge and back, with the host's own broker as one of the backends."""

import json
import os
import sys

import pytest

import unijob
from bridge import celery_shop
from live_move import LiveMove
from unijob_celery import CeleryAdapter
from unijob_contract.deployment import Deployment

APP = """
import json, os, unijob, unijob_celery
from bridge.celery_shop import app

given = json.loads(os.environ["TEST_OPTIONS"])
unijob.configure(unijob_celery.CeleryAdapter(app), backends={"new": os.environ["UNIJOB_URL"]}, **given["moving"])
"""


class Move(Deployment):
    """`url` is the new backend's, and the default one is the host's own Celery."""

    remote = True

    def __init__(self, url, folder, shop):
        self.shop, self.own = shop, CeleryAdapter(shop.app)
        (folder / "moving_shop.py").write_text(APP)
        super().__init__(url, folder)

    def configure(self, overrides=None):
        self.options = {"moving": {"store": f"sqlite:///{self.folder}/store.db", "overrides": overrides}}
        unijob.configure(self.own, backends={"new": self.url}, **self.options["moving"])

    def environment(self, **more):
        return super().environment(UNIJOB_APP="moving_shop", **more)

    def start_celery(self):
        queue = self.shop.app.conf.task_default_queue
        flags = ["-P", "solo", "-Q", queue, "--without-mingle", "--without-gossip"]
        return self.launch([sys.executable, "-m", "celery", "-A", "moving_shop", "worker", *flags])

    def migrate(self, source, target):
        return self.report("migrate", "--from", source, "--to", target, "--native")


@pytest.fixture
def move(server, tmp_path, monkeypatch, own_hooks):
    results = server("redis").url.removesuffix("/0") + "/3"
    conf = {"broker_url": results, "result_backend": results, "task_default_queue": f"shop-{os.urandom(4).hex()}"}
    monkeypatch.setenv("TEST_CELERY_SHOP", json.dumps(conf))
    site = Move(f"huey+sqlite:///{tmp_path}/jobs.db", tmp_path, celery_shop.make(**conf))
    yield site
    site.close()
    celery_shop.unsubscribe(site.shop.app)


def test_a_chain_in_flight_moves_whole_and_comes_back(move):
    shop = move.shop
    chained = (shop.add.s(1, 2) | shop.add.s(4) | shop.note.s()).apply_async(headers={"tenant": "acme"})
    shop.note.apply_async(["delayed"], countdown=1, headers={"tenant": "acme"})
    move.configure({"add": {"backend": "new"}})
    move.migrate("default", "new")

    worker = move.start("--backend", "new")
    [delayed] = move.wait("delayed")
    assert delayed.headers["tenant"] == "acme"
    assert chained.parent.get(40) == 7
    worker.stop()
    assert 7 not in move.marks()  # its last link is routed natively, where no worker is up yet

    back = (shop.add.s(10, 20) | shop.note.s()).delay()
    move.configure()
    move.migrate("new", "default")
    move.start_celery()
    assert (chained.get(40), back.get(40)) == (7, 30)
    assert list(shop.app.control.inspect(limit=1, timeout=20).stats())
    assert sorted(str(mark) for mark in move.marks() if not str(mark).startswith("worker_")) == ["30", "7", "delayed"]


def test_a_short_live_move_from_rabbitmq_and_back_loses_and_repeats_nothing(server, tmp_path):
    results = server("redis").url.removesuffix("/0") + "/3"
    new = f"huey+sqlite:///{tmp_path}/jobs.db"
    found = LiveMove(tmp_path, old=server("amqp").url, new=new, results=results, pause=0.2, runs=2).run()
    assert (found["lost"], found["repeated"]) == ([], [])
    assert found["moved"] > 0
    assert found["moved_back"] > 0


def test_check_says_what_would_be_refused_or_change(move):
    assert move.report("check")["problems"] == []

    report = move.report("check", "--against", "new", code=1)
    assert [name for name, found in report["jobs"].items() if found["refused"]] == ["limited"]
    assert "runs again" in report["jobs"]["gated_late"]["changes"][0]
    assert report["jobs"]["add"] == {"refused": [], "changes": []}
    assert "result backend is on the old broker's server" in report["bridge"][0]
    assert report["worker"] == "unijob worker -A moving_shop --backend new -q default"
    assert "s3cret" not in json.dumps(report)
