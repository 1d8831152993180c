"""The subjects of the probes: a host alone, a host with unijob attached, and unijob from a URL."""

import sys
from importlib import import_module
from importlib.util import find_spec

from hosts import queue_name, settings
from unijob._matrix.subject import OptionRefused, ThroughUnijob


def _host():
    return import_module(f"hosts.{settings()['host']}_host")


def _features():
    """A host that the tests also start keeps what only the probes need in a second file."""
    name = f"hosts.{settings()['host']}_features"
    return import_module(name) if find_spec(name) else _host()


def _shown_by_monitors(bench, *, through_unijob):
    import monitors  # it is slow to import, and only one probe needs it

    return monitors.shown(bench, through_unijob=through_unijob)


class _OnAHost:
    def __init__(self):
        self._host = _host()
        super().__init__()

    def command(self, queues):
        return self._host.command(queues)

    def timer(self):
        return _features().timer()

    def default_limit(self):
        return _features().default_limit()

    def monitors(self, bench):
        return _shown_by_monitors(bench, through_unijob=isinstance(self, ThroughUnijob))


class Alone(_OnAHost):
    def send(self, order):
        return self._feature("send_rated")(order) if order.rated else self._host.send(order)

    def cancel(self, sent):
        self._feature("cancel")(sent)

    def send_flow(self):
        self._feature("send_flow")()

    def remains(self):
        return self._host.remains()

    def require_store(self):
        pass

    def supplied(self):
        return []

    def _feature(self, name):
        if not hasattr(_features(), name):
            raise OptionRefused("it has no call for that")
        return getattr(_features(), name)


class Attached(_OnAHost, ThroughUnijob):
    def queue(self, name):
        return name if (settings()["host"], name) == ("celery", "default") else queue_name(name)

    def remains(self):
        waiting, failed = self._host.remains()
        running = ThroughUnijob.remains(self)[0] if settings()["host"] == "huey" else 0  # the store has those
        return waiting + running, failed if settings()["host"] == "django" else self.parked()

    def scheduler(self):
        return [sys.executable, "-m", "unijob", "scheduler", "-A", self._host.__name__]


class FromAURL(ThroughUnijob):
    def monitors(self, bench):
        return _shown_by_monitors(bench, through_unijob=True)
