"""Dramatiq's worker, with one consumer for all its queues.

Stock Dramatiq has a consumer for each queue, and each fetches ahead: urgent jobs then wait behind what it holds.
"""

from collections.abc import Callable
from typing import Any

import dramatiq

from unijob.adapter import Worker
from unijob_brokers.ticket import Ticket, set_log_level

_ALL_QUEUES = "unijob"
_POLL_MS = 200
_AS_LONG_AS_JOBS_RUN_MS = 10**11


def work(consume: Callable[[], dramatiq.Consumer], core: Worker) -> None:
    set_log_level(core.log_level, "dramatiq")
    worker = dramatiq.Worker(_Broker(consume), worker_threads=core.concurrency, worker_timeout=_POLL_MS)
    worker.consumers = _OneConsumer()
    worker.start()
    while worker.consumers[_ALL_QUEUES].is_alive() and not core.stopping.wait(1):
        pass
    worker.stop(timeout=_AS_LONG_AS_JOBS_RUN_MS)


class _OneConsumer(dict[str, Any]):
    def __missing__(self, queue: str) -> Any:
        return self[_ALL_QUEUES]


class _Broker(dramatiq.Broker):
    def __init__(self, consume: Callable[[], dramatiq.Consumer]) -> None:
        super().__init__(middleware=[])  # the default ones would add 20 retries and a limit of 10 minutes
        self.queues = {_ALL_QUEUES: None}
        self._consume = consume
        self._runner = dramatiq.Actor(
            Ticket.run, broker=self, actor_name="unijob", queue_name=_ALL_QUEUES, priority=0, options={}
        )

    def declare_queue(self, queue_name: str) -> None:
        pass

    def consume(self, queue_name: str, prefetch: int = 1, timeout: int = 0) -> dramatiq.Consumer:
        return self._consume()

    def get_actor(self, actor_name: str) -> dramatiq.Actor[Any, Any]:
        """Messages carry the job's real name, and the core decides what becomes of an unknown one."""
        return self._runner
