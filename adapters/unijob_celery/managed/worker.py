"""Celery's worker, with one task that hands every message to the core."""

import logging
import os
import socket
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import bootsteps
from celery.app.trace import setup_worker_optimizations
from celery.exceptions import CPendingDeprecationWarning
from celery.worker import WorkController, state
from celery.worker.consumer import Consumer as CeleryConsumer
from kombu import Exchange, Queue

from unijob.adapter import JobFailed
from unijob_celery import message
from unijob_celery.answer import answering
from unijob_celery.compat import drop_unsent_events
from unijob_celery.managed.app import App
from unijob_celery.managed.transport import Read, connection_to
from unijob_engine.consumer import Consumer, set_log_level

_WATCH_EVERY = 0.1
_EVENTS_AT_ONCE = 300


def _is_no_rejection(record: logging.LogRecord) -> bool:
    """Celery would log a traceback for each job that a stop gives back."""
    return bool(getattr(record, "data", {}).get("description") != "rejected")


def work(name: str, consumer: Consumer, read: Read, connect: Callable[[], Any]) -> None:
    """`connect` gives a kombu connection to the broker, for Celery's events."""
    core, app = consumer.worker, App(name, partial(connection_to, consumer, read), connect)
    set_log_level(core.log_level, "celery", "kombu", "amqp")
    logging.getLogger("celery.app.trace").addFilter(_is_no_rejection)
    # It advises cancelling running jobs when the connection drops, which threads cannot do.
    warnings.filterwarnings("ignore", category=CPendingDeprecationWarning, module="celery")
    app.conf.task_queues, app.conf.task_default_queue = [Queue(name, Exchange(""), name, no_declare=True)], name

    @app.task(name=message.TASK, bind=True, shared=False, throws=(JobFailed,))  # type: ignore[untyped-decorator]
    def run(task: Any, payload: str) -> None:
        with answering(celery_logs=False):
            consumer.execute(payload, task.request.unijob_delivery).result()

    class Guarded(CeleryConsumer):
        def create_task_handler(self) -> Callable[[Any], None]:
            handle = super().create_task_handler()

            def on_message(delivered: Any) -> None:
                try:
                    message.require_ours(delivered)
                    delivered.headers["unijob_delivery"] = delivered.delivery_tag  # the task runs in this process
                    handle(delivered)
                except Exception as error:
                    self.on_decode_error(delivered, error)

            return on_message

        def on_decode_error(self, delivered: Any, error: Exception) -> None:
            if not delivered.acknowledged:
                consumer.park(delivered.delivery_tag, error)

    class Watch(bootsteps.StartStopStep):
        requires = ("celery.worker.components:Timer",)

        def start(self, controller: Any) -> None:
            controller.timer.call_repeatedly(_WATCH_EVERY, self.look, (controller,))

        def look(self, controller: Any) -> None:
            if events := controller.consumer.event_dispatcher:
                # In batches, as Celery sends them on some brokers: one by one, they cost more than a job.
                events.buffer_group, events.buffer_limit = {"task"}, _EVENTS_AT_ONCE
                events.flush(errors=False)
                if drop_unsent_events(events) and events.connection.transport.driver_type == "amqp":
                    consumer.losses += 1  # redis-py reconnects by itself
            if core.stopping.is_set() and not state.reserved_requests:
                state.should_stop = os.EX_OK

    app.steps["worker"].add(Watch)
    hostname = f"{name}-{os.getpid()}@{socket.gethostname()}"
    setup_worker_optimizations(app, hostname)
    WorkController(
        app,
        hostname,
        pool="threads" if core.concurrency > 1 else "solo",  # passing a message to another thread takes time
        concurrency=core.concurrency,
        consumer_cls=Guarded,
        without_mingle=True,
        without_gossip=True,
    ).start()
