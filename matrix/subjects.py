"""A host as the subject of a probe: alone, or with unijob attached."""

import sys
from dataclasses import replace
from importlib import import_module

from hosts import queue_name, settings
from unijob._matrix.subject import ThroughUnijob


class Alone:
    def __init__(self):
        host = import_module(f"hosts.{settings()['host']}_host")
        self.send, self.command, self.remains = host.send, host.command, host.remains

    def supplied(self):
        return []


class Attached(ThroughUnijob):
    def __init__(self):
        self._host = import_module(f"hosts.{settings()['host']}_host")
        super().__init__()

    def send(self, order):
        celerys_own = settings()["host"] == "celery" and order.queue == "default"
        super().send(order if celerys_own else replace(order, queue=queue_name(order.queue)))

    def command(self, queues):
        return self._host.command(queues)

    def remains(self):
        waiting, failed = self._host.remains()
        return waiting, failed if settings()["host"] == "django" else self.parked()

    def scheduler(self):
        return [sys.executable, "-m", "unijob", "scheduler", "-A", self._host.__name__]
