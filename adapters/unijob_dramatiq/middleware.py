"""The actor and the middleware by which a host's Dramatiq runs jobs."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import dramatiq

from unijob.adapter import (
    DEFAULT_QUEUE,
    Adapter,
    JobFailed,
    Serving,
    deliver,
    deliver_native,
    is_known_queue,
    job_names,
    known_queues,
    log_failure,
    start_background,
)
from unijob_dramatiq.native import call_in, payload_of
from unijob_dramatiq.redelivery import Redeliveries, is_redelivered

# None of the host's middleware may limit or retry a job, and none logs a failure that the core has dealt with.
OPTIONS = {
    "time_limit": float("inf"),
    "max_age": None,
    "throws": (JobFailed,),
    "store_results": False,
    "notify_shutdown": False,
}
_RETRY_OPTIONS = ("max_retries", "min_backoff", "max_backoff", "retry_when", "throws")  # the job has rules of its own


class Middleware(dramatiq.Middleware):
    def __init__(self, adapter: Adapter, broker: dramatiq.Broker, adopt: bool) -> None:
        self._redeliveries = Redeliveries(adapter, broker)
        self._adapter = adapter
        self._adopts = adopt
        self._in_thread = threading.local()
        self._stopping = threading.Event()
        self._background: Any = None

    def run(self, name: str) -> None:
        """The actor. Its one argument is the job's name, for Dramatiq's logs."""
        message = self._in_thread.message
        self._deliver(message, partial(deliver, self._adapter, payload_of(message), DEFAULT_QUEUE))

    def run_adopted(self, /, *args: Any, **kwargs: Any) -> object:
        message = self._in_thread.message
        message.options["max_retries"] = 0  # the job has rules of its own
        return self._deliver(message, partial(deliver_native, self._adapter, call_in(message), message.encode))

    def before_worker_boot(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        for name in job_names() if self._adopts else ():
            self._adopt(broker, name)
        # A worker consumes only declared queues, whatever -Q says.
        for queue in [*known_queues(), *filter(is_known_queue, worker.consumer_whitelist or ())]:
            broker.declare_queue(queue)
        self._stopping.clear()
        queues = sorted(worker.consumer_whitelist or broker.get_declared_queues())
        self._background = start_background(self._adapter, Serving(queues, worker.worker_threads))

    def before_worker_shutdown(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        self._stopping.set()
        if self._background:
            self._background.close()

    def before_process_message(self, broker: dramatiq.Broker, message: dramatiq.MessageProxy) -> None:
        self._in_thread.message = message

    def after_process_message(
        self, broker: dramatiq.Broker, message: dramatiq.MessageProxy, *, result: Any = None, exception: Any = None
    ) -> None:
        if isinstance(exception, JobFailed):
            log_failure(exception)
            message.failed = False  # or a copy would lie among the dead letters for a week

    def _deliver(self, message: Any, delivery: Callable[..., object]) -> object:
        redelivered = is_redelivered(message)
        with self._redeliveries.counting(message) as crashes:
            return delivery(crashes=crashes, redelivered=redelivered, hold=True, stopping=self._stopping.is_set)

    def _adopt(self, broker: dramatiq.Broker, name: str) -> None:
        old = broker.actors.pop(name, None)
        kept = {key: value for key, value in (old.options if old else {}).items() if key not in _RETRY_OPTIONS}
        queue = old.queue_name if old else DEFAULT_QUEUE
        options = OPTIONS | kept
        dramatiq.Actor(self.run_adopted, broker=broker, actor_name=name, queue_name=queue, priority=0, options=options)
