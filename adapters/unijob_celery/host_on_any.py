"""A host's Celery on a broker other than Redis and RabbitMQ. kombu publishes, and the store keeps what has to wait."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

from celery import Celery
from kombu import Producer

from unijob._fork import PerProcess
from unijob.adapter import Capabilities, Counts, Envelope, StoreBackedAdapter, Verdict
from unijob_celery import message
from unijob_celery.host import capabilities_of, hosts_queues, namespace, our_name, queue_name
from unijob_engine.timeouts import CONNECT_TIMEOUT, url_of


class HostOnAnyBroker(StoreBackedAdapter):
    def __init__(self, app: Celery, connection: Any) -> None:
        self._app = app
        self._options = connection.transport_options
        scheme = f"celery+{connection.transport.driver_type}"
        self._is_in_memory = connection.transport.driver_type == "memory"
        self._url = url_of(scheme, connection.hostname or "", None, connection.password, "")
        self.name = str(self._url)
        self._idle = PerProcess[SimpleQueue[Any]](SimpleQueue)
        self.host = f"{namespace(app)} {self._options.get('queue_name_prefix', '')}"

    def capabilities(self, queue: str) -> Capabilities:
        return capabilities_of(self._app, queue, priority=False, fix="This broker has none; use Redis or RabbitMQ.")

    def store(self) -> str | None:
        return "memory://" if self._is_in_memory else None

    def queues(self) -> list[str]:
        return [*self.holding.queues(), *(our_name(self._app, name) for name in hosts_queues(self._app))]

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        counts = {}
        for queue in queues:
            held = self.holding.counts(queue)
            ready = held.ready or 0
            if self.capabilities(queue).queue:
                ready += self._count_on_broker(queue)
            counts[queue] = replace(held, ready=ready, running=None)
        return counts

    def verdict(self, queues: Sequence[str]) -> Verdict:
        return Verdict(None, "This broker does not show what workers hold. Stop them, and rely on the counts.")

    def risks(self, queues: Sequence[str]) -> list[str]:
        return [*self.holding.store.risks(), *self._brokers_risks(queues)]

    def publish(self, envelope: Envelope) -> None:
        with self._translating():
            self._put(envelope)

    def _brokers_risks(self, queues: Sequence[str]) -> list[str]:
        if self._url.broker == "pgmq":
            return [
                "A job that runs for longer than the broker's visibility_timeout starts twice, and a killed worker's "
                "job comes back only after it. Set it, in broker_transport_options, just above your longest job."
            ]
        return ["This transport deletes a message as a worker takes it, so a killed worker's jobs are lost."]

    def _count_on_broker(self, queue: str) -> int:
        with self._translating(), self._connected() as connection:
            return int(self._queue(queue)(connection.default_channel).queue_declare().message_count)

    def _put(self, envelope: Envelope, **more_properties: object) -> None:
        body, headers, properties = message.describe(envelope)
        queue = self._queue(envelope.queue)
        with self._connected() as connection:
            Producer(connection).publish(
                body,
                routing_key=queue.name,
                serializer=self._app.conf.task_serializer,
                headers=headers,
                declare=[queue],
                **properties,
                **more_properties,
            )

    def _queue(self, queue: str) -> Any:
        known = self._app.amqp.queues
        name = queue_name(self._app, queue)
        return known[name] if name in known else known.new_missing(name)

    def _own_options(self) -> dict[str, Any]:
        """Give the transport options in which our connections differ from the host's, so that they give up in time."""
        return {"max_retries": 0}

    def _translating(self) -> AbstractContextManager[None]:
        return self._url.translating(Exception)  # each transport has errors of its own

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        """Lend a connection of our own. After an error it is not used again."""
        try:
            connection = self._idle.get().get_nowait()
        except Empty:
            options = self._own_options()
            connection = self._app.connection_for_write(connect_timeout=CONNECT_TIMEOUT, transport_options=options)
        yield connection
        self._idle.get().put(connection)
