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
from unijob_engine.rabbitmq.address import Address
from unijob_engine.rabbitmq.connection import Connection, body_of
from unijob_engine.rabbitmq.queues import CONSUMER_TIMEOUT_RISK, RabbitMQQueues
from unijob_engine.rabbitmq.topology import HostTopology, show_holding, sizes
from unijob_engine.timeouts import url_of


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
        super().__init__(url, addresses, HostTopology(namespace(app), lambda q: queue_name(app, q), self._declare))
        self.name = str(url)
        self._for_good = ExitStack()

    def capabilities(self, queue: str) -> Capabilities:
        declared = self._queue(queue)
        arguments = (declared and declared.queue_arguments) or {}
        levels = arguments.get("x-max-priority") or (declared and declared.max_priority) or 0
        fix = (
            "Set task_queue_max_priority=9, or give this classic queue x-max-priority=9. "
            "RabbitMQ cannot add that to a queue that exists: drain and delete it, or use a new name."
        )
        has_ten = levels >= max(PRIORITIES) and arguments.get("x-queue-type") != "quorum"
        return capabilities_of(self._app, queue, priority=has_ten, fix=fix)

    def render(self, envelope: Envelope) -> message.Rendered:
        return render_for(self._app, envelope)

    def show_stopping(self) -> None:
        """A stopping worker cancels its consumers before its jobs end, and `status` would no longer see it."""
        with suppress(BrokerError):
            show_holding(self._for_good.enter_context(self.pool.acquire()).channel, self.topology)

    def content(self, message: Any) -> native.Content:
        kind, encoding = (message.properties.get(name) for name in ("content_type", "content_encoding"))
        return native.content_of(self._app, body_of(message), message.headers or {}, kind, encoding)

    def queues(self) -> list[str]:
        return [*super().queues(), *(our_name(self._app, name) for name in hosts_queues(self._app))]

    def verdict(self, queues: Sequence[str]) -> Verdict:
        with self.pool.acquire() as connection:
            if any(sizes(connection, DELAY_QUEUES).values()):
                return Verdict(False, "Tasks wait in Celery's own celery_delayed queues. Let them come due.")
        return super().verdict(queues)

    def risks(self, queues: Sequence[str]) -> list[str]:
        declared = [each for each in map(self._queue, queues) if each is not None]
        return [CONSUMER_TIMEOUT_RISK, *(risk for each in declared for risk in _queue_risks(each))]

    def _queue(self, queue: str) -> Any:
        """The host's description of it. Looking a missing one up would add it to those that the worker consumes."""
        queues, name = self._app.amqp.queues, queue_name(self._app, queue)
        if name in queues:
            return queues[name]
        return self._app.amqp.Queues([queues.new_missing(name)])[name] if queues.create_missing else None

    def _declare(self, connection: Connection, queue: str) -> None:
        declared = self._queue(queue)
        if declared is not None and not declared.no_declare:
            arguments = to_rabbitmq_queue_arguments(
                declared.queue_arguments or {},
                **{name: getattr(declared, name) for name in _QUEUE_OPTIONS},
            )
            connection.channel.queue_declare(
                declared.name, durable=declared.durable, auto_delete=declared.auto_delete, arguments=arguments
            )


_QUEUE_OPTIONS = ("expires", "message_ttl", "max_length", "max_length_bytes", "max_priority")


def _queue_risks(queue: Any) -> list[str]:
    limits = {"x-expires", "x-message-ttl", "x-max-length", "x-max-length-bytes"} & set(queue.queue_arguments or ())
    limits |= {name for name in _QUEUE_OPTIONS[:-1] if getattr(queue, name)}
    risks = [f"The queue {queue.name} drops messages by its {name}. Remove that." for name in sorted(limits)]
    if not queue.durable or queue.auto_delete:
        risks.append(f"The queue {queue.name} goes with a restart or its last worker. Make it durable.")
    return risks
