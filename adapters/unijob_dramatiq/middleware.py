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


class JobsMiddleware(dramatiq.Middleware):
    def __init__(self, adapter: Adapter, broker: dramatiq.Broker, adopt: bool) -> None:
        self._redeliveries = Redeliveries(adapter, broker)
        self._adapter = adapter
        self._adopts = adopt
        self._in_thread = threading.local()
        self._stopping = threading.Event()
        self._background: Any = None

    def run(self, name: str) -> None:
        """This is the actor. Its one argument is the job's name, for Dramatiq's logs."""
        message = self._in_thread.message
        self._deliver(message, partial(deliver, self._adapter, payload_of(message), DEFAULT_QUEUE))

    def run_adopted(self, /, *args: Any, **kwargs: Any) -> object:
        """This takes the place of each actor that has a job's name. Its arguments are read from the message."""
        message = self._in_thread.message
        message.options["max_retries"] = 0  # the job has rules of its own
        return self._deliver(message, partial(deliver_native, self._adapter, call_in(message), message.encode))

    def before_worker_boot(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        if self._adopts:
            for name in job_names():
                self._adopt(broker, name)
        # A worker consumes only declared queues, whatever -Q says.
        asked_for = [queue for queue in worker.consumer_whitelist or () if is_known_queue(queue)]
        for queue in [*known_queues(), *asked_for]:
            broker.declare_queue(queue)
        self._stopping.clear()
        queues = sorted(worker.consumer_whitelist or broker.get_declared_queues())
        self._background = start_background(self._adapter, Serving(queues, worker.worker_threads))

    def before_worker_shutdown(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        self._stopping.set()
        if self._background:
            self._background.close()

    def before_process_message(self, broker: dramatiq.Broker, message: dramatiq.MessageProxy) -> None:
        self._in_thread.message = message  # an actor is given only the arguments

    def after_process_message(
        self, broker: dramatiq.Broker, message: dramatiq.MessageProxy, *, result: Any = None, exception: Any = None
    ) -> None:
        if isinstance(exception, JobFailed):
            log_failure(exception)
            message.failed = False  # or a copy would lie among the dead letters for a week

    def _deliver(self, message: Any, delivery: Callable[..., object]) -> object:
        """Dramatiq cannot give a message back, so the delivery holds it for as long as the broker is down."""
        redelivered = is_redelivered(message)
        with self._redeliveries.counting(message) as crashes:
            return delivery(crashes=crashes, redelivered=redelivered, hold=True, stopping=self._stopping.is_set)

    def _adopt(self, broker: dramatiq.Broker, name: str) -> None:
        old = broker.actors.pop(name, None)
        queue = DEFAULT_QUEUE
        options = dict(OPTIONS)
        if old:
            queue = old.queue_name
            options |= {key: value for key, value in old.options.items() if key not in _RETRY_OPTIONS}
        dramatiq.Actor(self.run_adopted, broker=broker, actor_name=name, queue_name=queue, priority=0, options=options)
