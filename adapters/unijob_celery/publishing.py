"""Passing the call of a job through Celery's own `apply_async`, so that the host's task class and signals see it.

Only the last step is ours. Celery's producer waits for no confirm, blocks on a frozen broker, and cannot hold a delay.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from celery import Celery
from kombu import Producer

from unijob.adapter import Envelope, sealed
from unijob_celery import headers
from unijob_celery.host import queue_name
from unijob_celery.message import TASK

log = logging.getLogger("unijob")

T = TypeVar("T")


class Publisher:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._connection = app.connection_for_write()  # it never connects
        self._queues: dict[str, Any] = {}

    def around_call(self, envelope: Envelope, accept: Callable[[Envelope], T]) -> T:
        """Call `accept` once, where Celery would publish, with the headers that the host has added."""
        results: list[T] = []
        payload = sealed(envelope).dumps()

        def publish(options: Mapping[str, Any]) -> None:
            if not results:
                results.append(accept(envelope.with_headers(_added_by_host(options))))

        ways = [partial(self._app.send_task, TASK, ignore_result=True)]
        if not self._app.conf.task_always_eager:  # as in a worker, where `apply_async` would run the job
            ways.insert(0, self._app.tasks[TASK].apply_async)
        # A host's task class may put the publishing off, or leave it out. The job is accepted now all the same.
        for send in ways:
            send(
                (payload,),
                task_id=envelope.id,
                shadow=envelope.job,
                queue=self._queue(queue_name(self._app, envelope.queue)),
                producer=_LastStep(self._connection, publish),
                argsrepr="(...)",
                kwargsrepr="{}",
                add_to_parent=False,
            )
            if results:
                return results[0]
        return accept(envelope)

    def tell_monitors(self, envelopes: Sequence[Envelope]) -> None:
        """Send the `task-sent` event for messages that the broker has taken, if the host has turned that on."""
        if not self._app.conf.task_send_sent_event:
            return
        try:
            with self._app.producer_or_acquire() as producer:
                dispatcher = self._app.events.Dispatcher(enabled=False)
                for envelope in envelopes:
                    dispatcher.publish("task-sent", self._sent_event(envelope), producer)
        except Exception as error:  # raised, it would make the caller send the jobs again
            log.warning("A task-sent event was not sent, though its job was (%s).", type(error).__name__)

    def _sent_event(self, envelope: Envelope) -> dict[str, Any]:
        queue = queue_name(self._app, envelope.queue)
        return {
            "uuid": envelope.id,
            "root_id": envelope.id,
            "parent_id": envelope.host_headers().get("parent_id"),
            "name": envelope.job,
            "args": "(...)",
            "kwargs": "{}",
            "retries": envelope.attempt - 1,
            "eta": None,
            "expires": None,
            "queue": queue,
            "exchange": "",
            "routing_key": queue,
        }

    def _queue(self, name: str) -> Any:
        """Describe a queue. Given by its name, a missing one would be added to those that the worker consumes."""
        if name not in self._queues:
            known = self._app.amqp.queues
            self._queues[name] = known[name] if name in known else known.new_missing(name)
        return self._queues[name]


def _added_by_host(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` are those of kombu's `publish`, among which are the message's properties."""
    given = options.get("headers") or {}
    added = headers.of_message(given, options)
    if given.get("parent_id"):  # by this, monitors show which task enqueued the job
        added["parent_id"] = given["parent_id"]
    return added


class _LastStep(Producer):
    """It hands the task's message to a function, and drops `task-sent`, since the job may not be sent yet."""

    def __init__(self, connection: Any, publish: Callable[[Mapping[str, Any]], None]) -> None:
        super().__init__(connection, auto_declare=False)
        self._publish_job = publish

    def publish(self, body: Any, *args: Any, **options: Any) -> None:
        in_protocol_2 = (options.get("headers") or {}).get("task") == TASK
        in_protocol_1 = isinstance(body, dict) and body.get("task") == TASK
        if in_protocol_2 or in_protocol_1:
            self._publish_job(options)
