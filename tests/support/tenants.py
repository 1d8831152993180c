"""A host that carries its tenant in a header of its own, and jobs that note whose they run as."""

import os
import sys
import threading
from contextlib import contextmanager

import dramatiq
from celery import signals

import unijob
from unijob_contract import journal

_local = threading.local()
published = []


def current():
    return getattr(_local, "tenant", None)


@contextmanager
def tenant(name):
    _local.tenant = name
    try:
        yield
    finally:
        _local.tenant = None


def add_header(headers, **details):
    if current() is not None:
        headers["tenant"] = current()
    published.append(current())


def enter(task, **details):
    _local.tenant = task.request.get("tenant")


class Tenants(dramatiq.Middleware):
    def before_enqueue(self, broker, message, delay):
        add_header(message.options)

    def before_process_message(self, broker, message):
        _local.tenant = message.options.get("tenant")


def install(host):
    """Returns a function that undoes it."""
    if hasattr(host, "broker"):
        host.broker.add_middleware(Tenants())
        return lambda: None
    signals.before_task_publish.connect(add_header)
    signals.task_prerun.connect(enter)
    return lambda: (signals.before_task_publish.disconnect(add_header), signals.task_prerun.disconnect(enter))


if host_in_worker := os.environ.get("TEST_TENANTS_HOST"):
    install(sys.modules[host_in_worker])


def _note(mark):
    journal.write(mark, tenant=current())


@unijob.job
def plain(mark: str) -> None:
    _note(mark)


@unijob.job(limit=unijob.Limit(to=1))
def limited(mark: str) -> None:
    _note(mark)
    threading.Event().wait(0.2)


@unijob.job(rate=unijob.Rate(1, per=0.3))
def paced(mark: str) -> None:
    _note(mark)


@unijob.job(retry=unijob.Retry(attempts=2, wait=0.1))
def failing(mark: str) -> None:
    _note(mark)
    raise OSError
