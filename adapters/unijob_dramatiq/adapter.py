"""Attaching to a host's Dramatiq broker."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import dramatiq

from unijob.adapter import (
    DEFAULT_QUEUE,
    Adapter,
    AttachedAdapter,
    Envelope,
    NativeSchedule,
    NativeTask,
    callers_name_for,
    require_version,
    sealed,
)
from unijob.errors import ConfigurationError
from unijob_dramatiq import translating
from unijob_dramatiq.host import HostOnAnyBroker
from unijob_dramatiq.middleware import OPTIONS, JobsMiddleware
from unijob_dramatiq.native import ACTOR, hosts_options, message_for

T = TypeVar("T")


class DramatiqAdapter(AttachedAdapter):
    """Runs jobs on the host's broker, by the stock `dramatiq` command. The host's actors are left as they are.

        unijob.configure(DramatiqAdapter(broker))

    With `adopt`, a job also takes the messages of the actor that has its name, or one of its aliases.
    """

    def __init__(self, broker: dramatiq.Broker, *, adopt: bool = False) -> None:
        if not isinstance(broker, dramatiq.Broker):
            raise ConfigurationError(f"DramatiqAdapter takes a broker, and was given a {type(broker).__name__}.")
        require_version("DramatiqAdapter", dramatiq="1.17")
        self.app = broker
        self.adopts = adopt
        self._behind = _host(broker)
        self.name = f"the Dramatiq broker {self._behind.name}"
        self._variable = callers_name_for(broker)
        if ACTOR in broker.actors:
            raise ConfigurationError("This broker has a DramatiqAdapter already; use that one.")
        middleware = JobsMiddleware(self, broker, adopt)
        dramatiq.Actor(
            middleware.run, broker=broker, actor_name=ACTOR, queue_name=DEFAULT_QUEUE, priority=0, options=OPTIONS
        )
        # It goes first in the list, so that it has the last word after a message.
        first = type(broker.middleware[0]) if broker.middleware else None
        broker.add_middleware(middleware, before=first)

    @property
    def behind(self) -> Adapter:
        return self._behind

    def around_call(self, envelope: Envelope, accept: Callable[[Envelope], T]) -> T:
        """The host's middleware sees a message like the one that is written, and adds its options to that."""
        message = message_for(sealed(envelope), {})
        self.app.emit_before("enqueue", message, None)
        result = accept(envelope.with_headers(hosts_options(message.options)))
        self.app.emit_after("enqueue", message, None)
        return result

    def native_tasks(self) -> list[NativeTask]:
        return translating.tasks(self.app)

    def native_schedules(self) -> list[NativeSchedule]:
        return []

    def worker_command(self, queues: Sequence[str]) -> str:
        return f"dramatiq MODULE:{self._variable}" if self._variable else "dramatiq MODULE"


def _host(broker: Any) -> Adapter:
    """Make the adapter for this kind of broker. Kinds go by name, so that no other broker's client is imported."""
    kinds = {cls.__name__ for cls in type(broker).__mro__ if cls.__module__.startswith("dramatiq.brokers")}
    if "RedisBroker" in kinds:
        from unijob_dramatiq.host_on_redis import HostOnRedis

        return HostOnRedis(broker)
    if "RabbitmqBroker" in kinds:
        from unijob_dramatiq.host_on_rabbitmq import HostOnRabbitMQ

        return HostOnRabbitMQ(broker)
    return HostOnAnyBroker(broker)
