"""The runbook, from native Celery on Redis to Dramatiq on RabbitMQ, under traffic and with one way back."""

import sys

APP = """
import os, pathlib, celery, unijob
from unijob_celery import CeleryAdapter
from unijob_contract import journal

app = celery.Celery("shop", broker=os.environ["OLD"])

def work(n):
    journal.write_outside(n, worker=os.environ["WORKER"])

if os.environ["WORKER"] == "native":
    app.task(name="shop.work")(work)
else:
    flag = lambda envelope: pathlib.Path("flag").read_text()
    unijob.configure(
        CeleryAdapter(app, adopt=True),
        backends={"new": os.environ["NEW"]},
        queue_prefix=os.environ["PREFIX"],
        overrides={"*": {"backend": flag}},
    )
    work = unijob.job(name="shop.work")(work)
"""
PRODUCER = """
import itertools, pathlib, time, shop
for n in itertools.count():
    if pathlib.Path("stop").exists():
        break
    wait = 3 if n % 10 == 0 else None
    if pathlib.Path("converted").exists():
        shop.work.using(wait=wait).enqueue(n)
    else:
        shop.app.send_task("shop.work", [n], countdown=wait)
    time.sleep(0.04)
print(n)
"""


def test_every_job_runs(make_site):
    old, site = make_site("attached-celery+redis", app=None, tuning={}), make_site("dramatiq+amqp")
    (site.folder / "shop.py").write_text(APP)
    shop = {"OLD": old.url, "NEW": site.url, "PREFIX": site.prefix, "UNIJOB_APP": "shop", "UNIJOB_URL": ""}

    def route(name):
        (site.folder / "next").write_text(name)
        (site.folder / "next").replace(site.folder / "flag")

    def serving(name, command):
        """Start a worker, and wait until traffic reaches it."""
        worker = site.launch([sys.executable, "-m", *command.split()], WORKER=name, **shop)
        site.until(lambda: sum(run.worker == name for run in site.entries()) > 20)
        return worker

    def unijob(command):
        return site.command(*command.split(), WORKER="operator", **shop).stdout

    celery = "celery -A shop worker -c 2 --without-mingle --without-gossip"
    route("default")
    producer = site.launch([sys.executable, "-c", PRODUCER], WORKER="producer", **shop)
    native = serving("native", celery)
    adopting = serving("adopting", celery)
    native.stop()
    (site.folder / "converted").touch()
    assert "shop.work: No change." in unijob("check --against new")

    route("new")
    serving("first try", "unijob worker --backend new").stop()
    site.until(lambda: site.counts().ready)
    route("default")
    assert "Moved 0" not in unijob("migrate --from new --to default")

    adopting.stop()
    site.until(lambda: old.counts().ready)
    route("new")
    serving("second try", "unijob worker --backend new")
    assert "Moved 0" not in unijob("migrate --from default --to new --native")
    assert "Drained." in unijob("status --backend default")

    (site.folder / "stop").touch()
    assert producer.wait() == 0, producer.log
    site.until(lambda: set(site.marks()) == set(range(int(producer.log))))
    # A stock Celery worker can lose the acknowledgements of its last moment, and the two each hold up to 8 messages.
    assert len(site.marks()) - int(producer.log) <= 16
