"""Attaching to a host's Dramatiq broker."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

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
)
from unijob.errors import ConfigurationError
from unijob_dramatiq import translating
from unijob_dramatiq.host import HostOnAnyBroker
from unijob_dramatiq.middleware import OPTIONS, Middleware
from unijob_dramatiq.native import ACTOR, ENVELOPE, message_for


class DramatiqAdapter(AttachedAdapter):
    """Runs jobs on the host's broker, by the stock `dramatiq` command. The host's actors are left as they are.

        unijob.configure(DramatiqAdapter(broker))

    With `adopt`, a job also takes the messages of the actor that has its name, or one of its aliases.
    """

    def __init__(self, broker: dramatiq.Broker, *, adopt: bool = False) -> None:
        if not isinstance(broker, dramatiq.Broker):
            raise ConfigurationError(f"DramatiqAdapter takes a broker, and was given a {type(broker).__name__}.")
        require_version("DramatiqAdapter", dramatiq="1.17")
        self.app, self.adopts, self._behind = broker, adopt, _host(broker)
        self.name = f"the Dramatiq broker {self._behind.name}"
        self._variable = callers_name_for(broker)
        if ACTOR in broker.actors:
            raise ConfigurationError("This broker has a DramatiqAdapter already; use that one.")
        middleware = Middleware(self, adopt)
        dramatiq.Actor(
            middleware.run, broker=broker, actor_name=ACTOR, queue_name=DEFAULT_QUEUE, priority=0, options=OPTIONS
        )
        # First in the list, so that it has the last word after a message.
        broker.add_middleware(middleware, before=type(broker.middleware[0]) if broker.middleware else None)

    @property
    def behind(self) -> Adapter:
        return self._behind

    def send(self, envelopes: Sequence[Envelope]) -> None:
        self._past_the_middleware(envelopes, self._behind.send)

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        self._past_the_middleware(envelopes, partial(self._behind.resend, front=front))

    def _past_the_middleware(self, envelopes: Sequence[Envelope], write: Callable[[Sequence[Envelope]], None]) -> None:
        if isinstance(self._behind, HostOnAnyBroker):  # its own `enqueue` calls them
            return write(envelopes)
        messages, traced = [message_for(envelope, {}) for envelope in envelopes], []
        for envelope, message in zip(envelopes, messages, strict=True):
            self.app.emit_before("enqueue", message, None)  # tracing middleware adds its options here
            traced.append(envelope.with_headers({key: v for key, v in message.options.items() if key != ENVELOPE}))
        write(traced)
        for message in messages:
            self.app.emit_after("enqueue", message, None)
        return None

    def native_tasks(self) -> list[NativeTask]:
        return translating.tasks(self.app)

    def native_schedules(self) -> list[NativeSchedule]:
        return []

    def worker_command(self, queues: Sequence[str]) -> str:
        return f"dramatiq MODULE:{self._variable}" if self._variable else "dramatiq MODULE"


def _host(broker: Any) -> Adapter:
    """Each imports only its own broker's client."""
    kinds = {cls.__name__ for cls in type(broker).__mro__ if cls.__module__.startswith("dramatiq.brokers")}
    if "RedisBroker" in kinds:
        from unijob_dramatiq.host_on_redis import HostOnRedis

        return HostOnRedis(broker)
    if "RabbitmqBroker" in kinds:
        from unijob_dramatiq.host_on_rabbitmq import HostOnRabbitMQ

        return HostOnRabbitMQ(broker)
    return HostOnAnyBroker(broker)
