"""A Celery application as people write them. Only its last line knows of unijob."""

import functools
import json
import os
import signal
import time
from types import SimpleNamespace

import celery
from celery import signals
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded

import unijob_celery
from unijob_contract import journal

write = journal.write_outside


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Tracked(celery.Task):
    autoretry_for = (ConnectionError,)
    max_retries = 2
    default_retry_delay = 0

    def __call__(self, *args, **kwargs):
        write("called", retries=self.request.retries)
        return self.run(*args, **kwargs)

    def on_success(self, value, *more):
        write("on_success", value=value)

    def on_failure(self, error, *more):
        write("on_failure", error=type(error).__name__)


def make(**conf):
    app = celery.Celery("shop", set_as_current=False)
    app.conf.update(conf)
    task = functools.partial(app.task, shared=False)

    @task(name="add")
    def add(x, y):
        return x + y

    @task(name="note", bind=True)
    def note(self, mark, *more):
        write(mark, headers=self.request.headers, queue=self.request.delivery_info["routing_key"])
        return mark

    @task(name="size")
    def size(data):
        return len(data)

    @task(name="errback")
    def errback(request, error, traceback):
        write("errback", error=type(error).__name__)

    @task(name="flaky", base=Tracked, bind=True)
    @logged
    def flaky(self, failures):
        if self.request.retries < failures:
            raise ConnectionError("refused")
        return self.request.retries

    @task(name="polls", bind=True, max_retries=1)
    def polls(self, countdown=0, gate=None):
        write("polls", retries=self.request.retries)
        if gate:
            journal.pass_gate(gate)
        raise self.retry(countdown=countdown)

    @task(name="raises", throws=(KeyError,))
    def raises(name):
        raise {"KeyError": KeyError, "Ignore": Ignore, "OSError": OSError}[name]()

    @task(name="rejects", acks_late=True, bind=True)
    def rejects(self, requeue):
        write("rejects")
        if not self.request.delivery_info["redelivered"]:
            raise Reject("not now", requeue=requeue)

    @task(name="gated")
    def gated(mark, gate="gate"):
        write(mark)
        journal.pass_gate(gate)
        return mark

    @task(name="gated_late", acks_late=True, bind=True)
    def gated_late(self, mark):
        gated(mark)
        return self.request.delivery_info["redelivered"]

    @task(name="slow", soft_time_limit=0.2, time_limit=0.6)
    def slow(runs_on):
        try:
            time.sleep(60)
        except SoftTimeLimitExceeded:
            time.sleep(60 if runs_on else 0)
            return "cleaned up"

    @task(name="dies")
    def dies():
        write("dies")
        os.kill(os.getpid(), signal.SIGKILL)

    @task(name="limited", rate_limit="30/m")
    def limited():
        write("limited")

    unijob_celery.bridge(app)
    return SimpleNamespace(app=app, **{name: each for name, each in app.tasks.items() if "." not in name})


def unsubscribe(app):
    """A result that is collected later would try to reach its Redis for long, though that has stopped."""
    if consumer := getattr(app.backend, "result_consumer", None):
        consumer.stop()
        consumer._pubsub = None


def announce(name):
    getattr(signals, name).connect(lambda **details: write(name), weak=False)


if conf := os.environ.get("TEST_CELERY_SHOP"):  # in a worker
    app = make(**json.loads(conf)).app
    for name in ("worker_init", "worker_ready", "worker_process_init", "worker_process_shutdown", "worker_shutdown"):
        announce(name)
    signals.task_revoked.connect(
        lambda request, terminated, expired, **details: write("revoked", id=request.id, how=[terminated, expired]),
        weak=False,
    )
