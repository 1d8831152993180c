"""A host's Celery on RabbitMQ: its queues as it declares them, and their risks."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from celery import Celery
from kombu.transport.base import to_rabbitmq_queue_arguments

from unijob.adapter import (
    PRIORITIES,
    Capabilities,
    Envelope,
    Verdict,
)
from unijob.errors import BrokerError
from unijob_celery import message, native
from unijob_celery.compat import DELAY_QUEUES
from unijob_celery.host import capabilities_of, hosts_queues, namespace, nodes, our_name, queue_name, render_for
from unijob_celery.stored import as_stored
from unijob_engine.rabbitmq.address import Address
from unijob_engine.rabbitmq.connection import Connection
from unijob_engine.rabbitmq.frames import body_of
from unijob_engine.rabbitmq.queues import CONSUMER_TIMEOUT_RISK, RabbitMQQueues
from unijob_engine.rabbitmq.topology import HostTopology, show_holding, sizes
from unijob_engine.timeouts import url_of

# By these a queue drops messages. A host can give each as an option of kombu's, or as RabbitMQ's own argument.
_DROPPING_OPTIONS = ("expires", "message_ttl", "max_length", "max_length_bytes")
_DROPPING_ARGUMENTS = ("x-expires", "x-message-ttl", "x-max-length", "x-max-length-bytes")


def _address(node: dict[str, Any]) -> Address:
    return Address(
        host=node["hostname"],
        port=node["port"],
        user=node["userid"],
        password=node["password"],
        vhost=node["virtual_host"],
        heartbeat=0,
        tls=node["ssl"],
        login_method=node["login_method"],
    )


class HostOnRabbitMQ(RabbitMQQueues):
    def __init__(self, app: Celery, connection: Any) -> None:
        self._app = app
        addresses = [_address(node.info()) for node in nodes(app, connection)]
        address = addresses[0]
        url = url_of("celery+amqp", address.host, address.port, address.password, address.vhost)
        topology = HostTopology(namespace(app), lambda queue: queue_name(app, queue), self._declare)
        super().__init__(url, addresses, topology)
        self.name = str(url)
        self._until_exit = ExitStack()

    def capabilities(self, queue: str) -> Capabilities:
        fix = (
            "Set task_queue_max_priority=9, or give this classic queue x-max-priority=9. "
            "RabbitMQ cannot add that to a queue that exists: drain and delete it, or use a new name."
        )
        declared = self._queue(queue)
        priority = declared is not None and _has_ten_priorities(declared)
        return capabilities_of(self._app, queue, priority=priority, fix=fix)

    def render(self, envelope: Envelope) -> message.Rendered:
        return render_for(self._app, envelope)

    def show_stopping(self) -> None:
        """A stopping worker cancels its consumers before its jobs end, and `status` would no longer see it."""
        with suppress(BrokerError):
            connection = self._until_exit.enter_context(self.pool.acquire())
            show_holding(connection.channel, self.topology)

    def content(self, message: Any) -> native.Content:
        stored = as_stored(body_of(message), message.headers or {}, message.properties, message.delivery_info)
        return native.content_of(self._app, stored)

    def queues(self) -> list[str]:
        return [*super().queues(), *(our_name(self._app, name) for name in hosts_queues(self._app))]

    def verdict(self, queues: Sequence[str]) -> Verdict:
        with self.pool.acquire() as connection:
            if any(sizes(connection, DELAY_QUEUES).values()):
                return Verdict(False, "Tasks wait in Celery's own celery_delayed queues. Let them come due.")
        return super().verdict(queues)

    def risks(self, queues: Sequence[str]) -> list[str]:
        risks = [CONSUMER_TIMEOUT_RISK]
        for queue in queues:
            declared = self._queue(queue)
            if declared is not None:
                risks += _queue_risks(declared)
        return risks

    def _queue(self, queue: str) -> Any:
        """Give the host's description of a queue, or None if the host would not create it."""
        queues = self._app.amqp.queues
        name = queue_name(self._app, queue)
        if name in queues:
            return queues[name]
        if not queues.create_missing:
            return None
        # Looking it up in the host's own list would add it to the queues that the worker consumes.
        return self._app.amqp.Queues([queues.new_missing(name)])[name]

    def _declare(self, connection: Connection, queue: str) -> None:
        """Declare it exactly as the host does, or the worker's own declaration would fail."""
        declared = self._queue(queue)
        if declared is None or declared.no_declare:
            return
        options = {name: getattr(declared, name) for name in (*_DROPPING_OPTIONS, "max_priority")}
        arguments = to_rabbitmq_queue_arguments(declared.queue_arguments or {}, **options)
        connection.channel.queue_declare(
            declared.name, durable=declared.durable, auto_delete=declared.auto_delete, arguments=arguments
        )


def _has_ten_priorities(queue: Any) -> bool:
    arguments = queue.queue_arguments or {}
    if arguments.get("x-queue-type") == "quorum":
        return False
    highest = arguments.get("x-max-priority") or queue.max_priority or 0
    return bool(highest >= max(PRIORITIES))


def _queue_risks(queue: Any) -> list[str]:
    limits = [name for name in _DROPPING_ARGUMENTS if name in (queue.queue_arguments or {})]
    limits += [name for name in _DROPPING_OPTIONS if getattr(queue, name)]
    risks = [f"The queue {queue.name} drops messages by its {name}. Remove that." for name in sorted(limits)]
    if not queue.durable or queue.auto_delete:
        risks.append(f"The queue {queue.name} goes with a restart or its last worker. Make it durable.")
    return risks
