"""`celery+redis://`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from kombu import Connection
from kombu.transport.redis import Channel

from unijob.adapter import BackendURL, Envelope, Waiting, Worker
from unijob_brokers.inbox import Inbox
from unijob_brokers.redis.adapter import RedisAdapter
from unijob_brokers.redis.express import Command
from unijob_brokers.redis.shelf import Entry
from unijob_celery import message
from unijob_celery.app import App
from unijob_celery.native import content_on_redis
from unijob_celery.redis_transport import LeasingTransport


class CeleryOnRedis(RedisAdapter):
    front = "R"
    can = replace(RedisAdapter.can, supplied=RedisAdapter.can.supplied - {"priority"})

    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        super().__init__(url, prefix)
        self._app = App(self.namespace, self._connect)
        self._inbox: Inbox | None = None

    def ready_key(self, queue: str, priority: int) -> str:
        # kombu's lists, with `priority_steps` of 0 to 9.
        return self._celery_queue(queue) + (f"{Channel.sep}{priority}" if priority else "")

    def pushes(self, key: str, envelopes: Sequence[Envelope]) -> list[Command]:
        queue = self._celery_queue(envelopes[0].queue)
        stored = [
            message.for_redis(message.render(message.describe(each, queue)), queue, each.priority) for each in envelopes
        ]
        return [[b"LPUSH", key.encode(), *stored]]

    def read(self, queue: str, key: str, entries: list[Entry]) -> list[Waiting]:
        return [Waiting(queue, content_on_redis(self._app, item)) for item, _ in entries]

    def work(self, worker: Worker) -> None:
        from unijob_celery.worker import work

        with Inbox(self, worker) as self._inbox:
            queues = [self._celery_queue(queue) for queue in worker.queues]
            work(self._app, worker, queues, _Source(self._inbox))

    def _celery_queue(self, queue: str) -> str:
        return self.key(queue, "ready")

    def _connect(self, heartbeat: int) -> Any:
        options = {"inbox": self._inbox, "redis": self.client}
        return Connection(self.url.host, port=self.url.port, transport=LeasingTransport, transport_options=options)


class _Source:
    """A message's delivery tag is its claim. That holds without a connection, so losing one changes nothing."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox

    def queue_of(self, delivered: Any) -> str:
        return str(delivered.delivery_tag.queue)

    def prepare(self, delivered: Any, payload: str) -> Callable[[], None]:
        return self._inbox.ticket(payload, delivered.delivery_tag).run

    def connected(self) -> None:
        pass

    connecting = disconnected = stopping = connected
