"""Attaching to a host's Dramatiq broker."""

import logging
import threading
from collections.abc import Sequence
from typing import Any

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.brokers.redis import RedisBroker

from unijob.adapter import (
    DEFAULT_QUEUE,
    Adapter,
    AttachedAdapter,
    JobFailed,
    callers_name_for,
    deliver,
    deliver_native,
    is_known_queue,
    job_names,
    known_queues,
    start_background,
)
from unijob.errors import ConfigurationError
from unijob_dramatiq.host import HostOnRabbitMQ, HostOnRedis
from unijob_dramatiq.native import ACTOR, ENVELOPE, call_in

log = logging.getLogger("unijob")

# None of the host's middleware may limit or retry a job, and none logs a failure that the core has dealt with.
_OPTIONS = {
    "time_limit": float("inf"),
    "max_age": None,
    "throws": (JobFailed,),
    "store_results": False,
    "notify_shutdown": False,
}
_KEPT_BY_ADOPTION = ("store_results", "result_ttl", "max_age", "pipe_ignore")


class DramatiqAdapter(AttachedAdapter):
    """Runs jobs on the host's broker, by the stock `dramatiq` command. The host's actors are left as they are.

        unijob.configure(DramatiqAdapter(broker))

    With `adopt`, a job also takes the messages of the actor that has its name, or one of its aliases.
    """

    def __init__(self, broker: dramatiq.Broker, *, adopt: bool = False) -> None:
        self._behind: Adapter
        if isinstance(broker, RedisBroker):
            self._behind = HostOnRedis(broker)
        elif isinstance(broker, RabbitmqBroker):
            self._behind = HostOnRabbitMQ(broker)
        else:
            raise ConfigurationError(
                f"DramatiqAdapter takes a RedisBroker or a RabbitmqBroker, and was given a {type(broker).__name__}. "
                "In tests, configure inline:// instead."
            )
        self.name = f"the Dramatiq broker {self._behind.name}"
        self._variable = callers_name_for(broker)
        if ACTOR in broker.actors:
            raise ConfigurationError("This broker has a DramatiqAdapter already; use that one.")
        middleware = _Middleware(self, adopt)
        dramatiq.Actor(
            middleware.run, broker=broker, actor_name=ACTOR, queue_name=DEFAULT_QUEUE, priority=0, options=_OPTIONS
        )
        # First in the list, so that it has the last word after a message.
        broker.add_middleware(middleware, before=type(broker.middleware[0]) if broker.middleware else None)

    @property
    def behind(self) -> Adapter:
        return self._behind

    def worker_command(self, queues: Sequence[str]) -> str:
        return f"dramatiq MODULE:{self._variable}" if self._variable else "dramatiq MODULE"


class _Middleware(dramatiq.Middleware):
    def __init__(self, adapter: DramatiqAdapter, adopt: bool) -> None:
        self._adapter = adapter
        self._adopts = adopt
        self._in_thread = threading.local()
        self._stopping = threading.Event()
        self._background: Any = None

    def run(self, name: str) -> None:
        """The actor. Its one argument is the job's name, for Dramatiq's logs."""
        payload = str(self._in_thread.message.options.get(ENVELOPE))
        deliver(self._adapter, payload, DEFAULT_QUEUE, hold=True, stopping=self._stopping.is_set)

    def run_adopted(self, /, *args: Any, **kwargs: Any) -> object:
        message = self._in_thread.message
        message.options["max_retries"] = 0  # the job has rules of its own
        return deliver_native(
            self._adapter, call_in(message), message.encode, hold=True, stopping=self._stopping.is_set
        )

    def before_worker_boot(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        for name in job_names() if self._adopts else ():
            self._adopt(broker, name)
        # A worker consumes only declared queues, whatever -Q says.
        for queue in [*known_queues(), *filter(is_known_queue, worker.consumer_whitelist or ())]:
            broker.declare_queue(queue)
        self._stopping.clear()
        self._background = start_background(self._adapter)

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
            log.error("%s", exception.in_full())
            message.failed = False  # or a copy would lie among the dead letters for a week

    def _adopt(self, broker: dramatiq.Broker, name: str) -> None:
        old = broker.actors.pop(name, None)
        kept = {key: value for key, value in (old.options if old else {}).items() if key in _KEPT_BY_ADOPTION}
        queue = old.queue_name if old else DEFAULT_QUEUE
        options = _OPTIONS | kept
        dramatiq.Actor(self.run_adopted, broker=broker, actor_name=name, queue_name=queue, priority=0, options=options)
