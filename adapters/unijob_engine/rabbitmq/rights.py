"""Trying the rights that a worker needs on RabbitMQ, for `unijob check`.

RabbitMQ grants rights by patterns of names, and checks them before it looks at a request. So each is tried with a
request that changes nothing, and no queue is made or read.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import amqp

from unijob_engine.rabbitmq.connection import Connection
from unijob_engine.rabbitmq.topology import Topology

_SHOWN = 3


def missing_rights(connection: Connection, topology: Topology, queues: Sequence[str]) -> list[str]:
    ready = [topology.ready(queue) for queue in queues]
    ours = [*topology.shared_names(), *map(topology.failed, queues)]
    declared = ours if topology.borrowed else ours + ready  # a host may have its own queues declared for it
    with connection.side_channel() as channel:
        refused = {
            "configure": [name for name in declared if _is_refused(_declare_wrongly, channel, name)],
            "write to and read": [name for name in ours + ready if _is_refused(_unbind_nothing, channel, name)],
        }
    try:
        connection.publish([(f"{topology.namespace}:nowhere", amqp.Message(b""))])
    except amqp.exceptions.AccessRefused:
        connection.renew_channel()
        refused["write to"] = ["amq.default"]
    return [
        f"A worker has to {right} {_some(names)}, and RabbitMQ does not let this user. Grant it configure, write and "
        f"read on its queues and on every name that starts with {topology.namespace}:, and write on amq.default."
        for right, names in refused.items()
        if names
    ]


def _declare_wrongly(channel: Any, name: str) -> None:
    """It needs the right to configure, and then fails, since no queue can expire after 0 ms."""
    channel.queue_declare(name, durable=True, auto_delete=False, arguments={"x-expires": 0})


def _unbind_nothing(channel: Any, name: str) -> None:
    """It needs the rights to write to the queue and to read the exchange, which are given one name here."""
    channel.queue_unbind(name, name, routing_key="unijob-no-such-binding")


def _is_refused(request: Callable[[Any, str], None], channel: Any, name: str) -> bool:
    try:
        with suppress(amqp.exceptions.PreconditionFailed, amqp.exceptions.NotFound):
            request(channel, name)
    except amqp.exceptions.AccessRefused:
        return True
    return False


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:_SHOWN])
    if len(names) > _SHOWN:
        return f"{shown} and {len(names) - _SHOWN} more"
    return shown
