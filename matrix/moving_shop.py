"""The Celery application that `live_move.py` moves. Run as a program, it sends chains and chords until told to stop."""

import itertools
import json
import os
import time
from pathlib import Path

from celery import Celery, chord

import unijob
import unijob_celery
from unijob_contract import journal

given = json.loads(os.environ["LIVE_MOVE"])
folder = Path(given["folder"])

app = Celery("shop", broker=given["old"], backend=given["results"])
app.conf.task_default_queue = given["name"]


def done(order, step):
    journal.write_outside(f"{order} {step}", worker=os.environ["WORKER"])
    return order


@app.task(name="reserve")
def reserve(order):
    return done(order, "reserve")


@app.task(name="charge", bind=True)
def charge(task, order):
    if order % 3 == 0 and not task.request.retries:
        raise task.retry(countdown=1)
    return done(order, "charge")


@app.task(name="ship")
def ship(order):
    if isinstance(order, list):  # it is a chord's body
        [order] = set(order)
    return done(order, "ship")


def route(envelope):
    """A file stands for the feature flag of each task."""
    return "new" if (folder / f"shifted-{envelope.job}").exists() else "default"


unijob.configure(
    unijob_celery.CeleryAdapter(app),
    backends={"new": given["new"]},
    store=given["results"],
    queue_prefix=given["name"],
    overrides={"*": {"backend": route}},
)
unijob_celery.bridge(app)

if __name__ == "__main__":
    for order in itertools.count():
        if (folder / "stop").exists():
            break
        if order % 4:
            (reserve.s(order) | charge.s() | ship.s()).delay()
        else:
            chord([reserve.s(order), charge.s(order).set(countdown=2)], ship.s()).delay()
        time.sleep(given["pause"])
    (folder / "accepted").write_text(str(order))
