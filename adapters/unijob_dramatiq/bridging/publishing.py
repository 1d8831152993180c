"""Taking the place of the broker's `enqueue`, between the same calls of the middleware."""

import math
from datetime import UTC, datetime
from typing import Any

from dramatiq import Broker
from dramatiq.common import current_millis, dq_name, q_name
from dramatiq.errors import ConnectionClosed

from unijob.adapter import DEFAULT_PRIORITY, Bridge, Bridging, TaskMessage
from unijob.errors import BrokerError, EnqueueError
from unijob_dramatiq.native import ACTOR, as_content


class NotSent(EnqueueError, ConnectionClosed):
    """It is also the error that Dramatiq raises when its broker is down, which the host's code may catch."""


def intercept(broker: Any, bridging: Bridging) -> None:
    """The new class goes beneath the host's own subclass, whose `enqueue` may add a tenant or wait for a commit."""
    was_bridged = hasattr(broker, "unijob_bridging")
    broker.unijob_bridging = bridging
    if was_bridged:
        return
    kind = type(broker)
    stock = _stock_class(broker)

    def enqueue(self: Any, message: Any, *, delay: int | None = None) -> Any:
        # The first is a job, on its way to this broker's attached adapter.
        if message.actor_name == ACTOR or self.unijob_bridging.is_native(message.actor_name):
            return stock.enqueue(self, message, delay=delay)
        return _enqueue(self, message, delay)

    diverted = type(stock.__name__, (stock,), {"enqueue": enqueue})
    broker.__class__ = diverted if kind is stock else type(kind.__name__, (kind, diverted), {})


def _stock_class(broker: Broker) -> Any:
    """Give the class whose `enqueue` talks to the server."""
    subclasses = [cls for cls in type(broker).__mro__ if issubclass(cls, Broker) and cls is not Broker]
    return [cls for cls in subclasses if "enqueue" in vars(cls)][-1]


def _enqueue(broker: Any, message: Any, delay: int | None) -> Any:
    if delay is None:
        message = message.copy()  # the middleware changes its options, and a retry comes as a proxy
    else:
        message = message.copy(queue_name=dq_name(message.queue_name), options={"eta": current_millis() + delay})
    broker.emit_before("enqueue", message, delay)
    try:
        described = describe(broker, message)
    except Exception as error:  # such as a result that the encoder cannot pass on
        broker.unijob_bridging.note_unsendable(error)
        raise
    try:
        broker.unijob_bridging.send(described, message.args, message.kwargs)
    except EnqueueError as error:
        raise NotSent(str(error)) from error.__cause__  # type: ignore[no-untyped-call]
    broker.emit_after("enqueue", message, delay)
    return message


def describe(broker: Broker, message: Any) -> TaskMessage:
    eta = message.options.get("eta")
    priority = _priority(broker, message)
    return TaskMessage(
        name=message.actor_name,
        id=str(message.message_id),
        content=as_content(message),
        queue=q_name(message.queue_name),
        priority=priority,
        has_priority=priority != DEFAULT_PRIORITY,
        due=datetime.fromtimestamp(eta / 1000, UTC) if eta else None,
        attempt=message.options.get("retries", 0) + 1,
    )


def _priority(broker: Broker, message: Any) -> int:
    """RabbitMQ serves the highest `broker_priority` first, and then a worker runs the actor with the lowest number."""
    highest = getattr(broker, "max_priority", None)
    given = message.options.get("broker_priority")
    if highest and given:
        share: float = min(given / highest, 1)
        return DEFAULT_PRIORITY - math.ceil(share * DEFAULT_PRIORITY)
    actor = broker.actors.get(message.actor_name)
    return Bridge.priority_for(-actor.priority) if actor else DEFAULT_PRIORITY


def publish_natively(broker: Broker, message: Any) -> None:
    """`broker` has no middleware, since that has seen the message at its call."""
    delay = message.options.pop("eta", 0) - current_millis()
    message = message.copy(queue_name=q_name(message.queue_name))
    try:
        _stock_class(broker).enqueue(broker, message, delay=delay if delay > 0 else None)
    except Exception as error:  # each broker has errors of its own
        raise BrokerError(f"Dramatiq's {type(broker).__name__} failed ({type(error).__name__}).") from error
