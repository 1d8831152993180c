"""Sending a job by Celery's own `apply_async`, so that the host's task class, signals and tracing see it.

Only the last step is ours. Celery's producer waits for no confirm, blocks on a frozen broker, and cannot hold a delay.
"""

from collections.abc import Callable, Sequence
from typing import Any

from celery import Celery, signals
from kombu import Producer

from unijob.adapter import Envelope
from unijob_celery.host import queue_name
from unijob_celery.message import TASK

# The host's limits are not a job's, and the rest is written anew with the message.
_LEFT_OUT = {"timelimit", "expires", "eta", "lang", "task", "id", "shadow", "retries", "argsrepr", "kwargsrepr"}
_LEFT_OUT |= {"ignore_result", "origin", "root_id"}


class Publisher:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._connection = app.connection_for_write()  # it never connects
        self._queues: dict[str, Any] = {}

    def send(self, envelopes: Sequence[Envelope], write: Callable[[Sequence[Envelope]], None]) -> None:
        """`write` stores envelopes on the broker, each with the headers that it has gained."""
        one_by_one, written = bool(signals.after_task_publish.receivers), []
        for envelope in envelopes:

            def publish(headers: dict[str, Any], envelope: Envelope = envelope) -> None:
                kept = {name: value for name, value in headers.items() if value and name not in _LEFT_OUT}
                written.append(envelope.with_headers(kept))
                if one_by_one:
                    write([written.pop()])

            self._app.tasks[TASK].apply_async(
                (envelope.dumps(),),
                task_id=envelope.id,
                shadow=envelope.job,
                queue=self._queue(queue_name(self._app, envelope.queue)),
                producer=_LastStep(self._app, self._connection, publish),
                argsrepr="(...)",
                kwargsrepr="{}",
                add_to_parent=False,
            )
        if written:
            write(written)

    def _queue(self, name: str) -> Any:
        """Given by its name, a missing queue would be added to those that the worker consumes."""
        if name not in self._queues:
            known = self._app.amqp.queues
            self._queues[name] = known[name] if name in known else known.new_missing(name)
        return self._queues[name]


class _LastStep(Producer):
    def __init__(self, app: Celery, connection: Any, publish: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(connection, auto_declare=False)
        self._app, self._publish_job = app, publish

    def publish(self, body: Any, *args: Any, **options: Any) -> None:
        if (options.get("headers") or {}).get("task") == TASK:
            self._publish_job(options["headers"])
        elif isinstance(body, dict) and body.get("task") == TASK:  # protocol 1
            self._publish_job(options.get("headers") or {})
        else:  # the task-sent event
            with self._app.producer_or_acquire() as producer:
                producer.publish(body, *args, **options)
