"""A host's Celery on any other broker, such as Amazon SQS. kombu publishes, and the store keeps what has to wait."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

from celery import Celery
from kombu import Producer

from unijob._fork import PerProcess
from unijob.adapter import Capabilities, Counts, Envelope, StoreBackedAdapter, Verdict
from unijob_celery import message
from unijob_celery.host import capabilities_of, hosts_queues, namespace, our_name, queue_name
from unijob_engine.timeouts import ANSWER_TIMEOUT, CONNECT_TIMEOUT, url_of

_SQS_PATIENCE = {
    "connect_timeout": CONNECT_TIMEOUT,
    "read_timeout": ANSWER_TIMEOUT,
    "retries": {"total_max_attempts": 1},
}


class HostOnAnyBroker(StoreBackedAdapter):
    def __init__(self, app: Celery, connection: Any) -> None:
        self._app, self._options = app, connection.transport_options
        self._url = url_of(
            f"celery+{connection.transport.driver_type}", connection.hostname or "", None, connection.password, ""
        )
        self.name = str(self._url)
        self._idle = PerProcess[SimpleQueue[Any]](SimpleQueue)
        self.host = f"{namespace(app)} {self._options.get('queue_name_prefix', '')}"

    def capabilities(self, queue: str) -> Capabilities:
        can = capabilities_of(self._app, queue, priority=False, fix="This broker has none; use Redis or RabbitMQ.")
        predefined = self._options.get("predefined_queues")
        if predefined and self._options.get("queue_name_prefix", "") + queue_name(self._app, queue) not in predefined:
            return replace(can, queue=False, fixes={**can.fixes, "queue": f"Add {queue!r} to predefined_queues."})
        return can

    def queues(self) -> list[str]:
        return [*self.holding.queues(), *(our_name(self._app, name) for name in hosts_queues(self._app))]

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        counts = {}
        for queue in queues:
            held, ready = self.holding.counts(queue), 0
            if self.capabilities(queue).queue:
                with self._connected() as connection:
                    ready = self._queue(queue)(connection.default_channel).queue_declare().message_count
            counts[queue] = replace(held, ready=ready + (held.ready or 0), running=None)
        return counts

    def verdict(self, queues: Sequence[str]) -> Verdict:
        return Verdict(None, "This broker does not show what workers hold. Stop them, and rely on the counts.")

    def risks(self, queues: Sequence[str]) -> list[str]:
        return [
            *self.holding.store.risks(),
            "A job that runs for longer than the broker's visibility_timeout starts twice, and a killed worker's job "
            "comes back only after it. Set it, in broker_transport_options, just above your longest job.",
        ]

    def publish(self, envelope: Envelope) -> None:
        (body, headers, properties), queue = message.describe(envelope), self._queue(envelope.queue)
        with self._connected() as connection:
            Producer(connection).publish(
                body,
                routing_key=queue.name,
                serializer=self._app.conf.task_serializer,
                headers=headers,
                declare=[queue],
                **properties,
            )

    def _queue(self, queue: str) -> Any:
        known, name = self._app.amqp.queues, queue_name(self._app, queue)
        return known[name] if name in known else known.new_missing(name)

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        """A connection of our own, which gives up in time."""
        try:
            connection = self._idle.get().get_nowait()
        except Empty:
            options = {"max_retries": 0, "client-config": self._options.get("client-config", {}) | _SQS_PATIENCE}
            connection = self._app.connection_for_write(connect_timeout=CONNECT_TIMEOUT, transport_options=options)
        with self._url.translating(Exception):  # each transport has errors of its own
            yield connection
        self._idle.get().put(connection)
