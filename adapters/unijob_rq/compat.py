"""RQ's private names, and what differs between its versions."""

from collections.abc import Callable
from typing import Any

from redis import Redis
from rq import SimpleWorker
from rq.job import Job

_STOCK_LOOKUP: Any = vars(Job)["func"]


class EmbeddedWorker(SimpleWorker):
    """It runs in a thread of `unijob worker`, which has the signals."""

    def _install_signal_handlers(self) -> None:
        pass

    def _set_connection(self, connection: Redis) -> Redis:
        return connection  # RQ would stretch its timeout to minutes


def look_up_functions_with(find: Callable[[Job], Any]) -> None:
    """RQ imports a job's function by its name, and its only hook there is a job class on the command line."""
    Job.func = property(lambda job: find(job) or _STOCK_LOOKUP.fget(job))  # type: ignore[method-assign, assignment]
