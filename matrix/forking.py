"""Starting a probe as a fork of one process that has imported the backends, which saves a third of a run's CPU time.

Only the process that sends the jobs starts this way. Workers are always started by their own commands.
"""

import multiprocessing
import os
from multiprocessing.connection import wait
from pathlib import Path

from unijob._matrix import runner

# Django and SQLAlchemy are left out, because unijob notices that they are imported.
_PRELOADED = [
    "regenerate",  # each fork runs the main module's imports again
    "subjects",
    "celery.app.amqp",
    "celery.app.task",
    "celery.canvas",
    "kombu.transport.pyamqp",
    "kombu.transport.redis",
    "dramatiq.brokers.rabbitmq",
    "dramatiq.brokers.redis",
    "huey",
    "rq",
    "unijob_celery",
    "unijob_dramatiq",
    "unijob_huey",
    "unijob_rq",
]

_context = multiprocessing.get_context("forkserver")


class ForkedProbe:
    """It has those methods of a `Popen` that the runner uses."""

    def __init__(self, environment, folder):
        self._errors = Path(folder, "errors")
        self._errors.touch()
        _context.set_forkserver_preload(_PRELOADED)
        self._process = _context.Process(target=_probe, args=(environment, self._errors))
        self._process.start()
        # The process's own sentinel is closed by whichever thread first sees that it has ended.
        self._ended = os.dup(self._process.sentinel)

    def communicate(self):
        wait([self._ended])
        os.close(self._ended)
        return None, self._errors.read_text()

    def terminate(self):
        if self._process.is_alive():
            self._process.terminate()


def start(environment, folder):
    if environment["PYTHONPATH"] != os.environ["PYTHONPATH"]:  # it needs other versions than those that are loaded
        return runner.start_afresh(environment, folder)
    return ForkedProbe(environment, folder)


def _probe(environment, errors):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(errors, os.O_WRONLY), 2)
    runner.run_probe()
