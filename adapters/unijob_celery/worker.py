"""Celery's worker, with one task that hands every message to the core."""

import os
import socket
import warnings
from collections.abc import Callable
from typing import Any, Protocol

from celery import bootsteps
from celery.app.trace import setup_worker_optimizations
from celery.exceptions import CPendingDeprecationWarning
from celery.worker import WorkController, state
from celery.worker.consumer import Consumer
from kombu import Exchange, Queue

from unijob.adapter import NotSettled, Worker
from unijob.errors import BrokerError
from unijob_brokers.ticket import foreign, set_log_level
from unijob_celery import message
from unijob_celery.answer import answering
from unijob_celery.app import App

_WATCH_EVERY = 0.1


class Source(Protocol):
    """What differs between the brokers."""

    def queue_of(self, delivered: Any) -> str:
        """Which of our queues a kombu message came by."""

    def prepare(self, delivered: Any, payload: str) -> Callable[[], None]:
        """The call that delivers it to the core."""

    def connecting(self) -> None: ...

    def connected(self) -> None: ...

    def disconnected(self) -> None: ...

    def stopping(self) -> None: ...


def work(app: App, core: Worker, queues: list[str], source: Source, heartbeat: int = 0) -> None:
    """`queues` are the broker's names for them."""
    set_log_level(core.log_level, "celery", "kombu", "amqp")
    # It advises cancelling running jobs when the connection drops, which threads cannot do.
    warnings.filterwarnings("ignore", category=CPendingDeprecationWarning, module="celery")
    app.conf.task_queues = [Queue(name, Exchange(""), name, no_declare=True) for name in queues]
    app.conf.task_default_queue = queues[0]
    app.conf.broker_heartbeat = heartbeat

    @app.task(name=message.TASK, bind=True, shared=False)  # type: ignore[untyped-decorator]
    def run(task: Any, payload: str) -> None:
        with answering():
            task.request.unijob_deliver()

    class Guarded(Consumer):
        def connect(self) -> Any:
            source.connecting()
            connection = super().connect()
            try:
                source.connected()
            except BrokerError as error:
                connection.close()
                raise ConnectionError(str(error)) from None  # Celery connects again after this one
            return connection

        def on_connection_error_after_connected(self, error: Exception) -> None:
            source.disconnected()
            super().on_connection_error_after_connected(error)

        def create_task_handler(self) -> Callable[[Any], None]:
            handle = super().create_task_handler()

            def on_message(delivered: Any) -> None:
                try:
                    # The task runs in a thread of this process, so the request can carry a function.
                    delivered.headers["unijob_deliver"] = source.prepare(delivered, message.payload_of(delivered))
                    handle(delivered)
                except Exception as error:
                    self.on_decode_error(delivered, error)

            return on_message

        def on_decode_error(self, delivered: Any, error: Exception) -> None:
            body = delivered.body.encode() if isinstance(delivered.body, str) else bytes(delivered.body or b"")
            try:
                core.park_unreadable(body, source.queue_of(delivered), foreign(error))
            except NotSettled:
                delivered.requeue()
            else:
                delivered.ack()

    class Watch(bootsteps.StartStopStep):
        requires = ("celery.worker.components:Timer",)

        def start(self, controller: Any) -> None:
            controller.timer.call_repeatedly(_WATCH_EVERY, self.look, (controller,))

        def look(self, controller: Any) -> None:
            on_rabbitmq = controller.hub and controller.consumer.task_consumer
            if core.stopping.is_set():
                # Running jobs finish while the loop still answers heartbeats and sends acknowledgements.
                if on_rabbitmq:
                    if state.reserved_requests:
                        source.stopping()
                    on_rabbitmq.cancel()
                if not state.reserved_requests:
                    state.should_stop = os.EX_OK
            elif on_rabbitmq and len(on_rabbitmq.channel.callbacks) < len(queues):
                # Celery swallows this news when it comes with the first messages, and then waits for ever.
                raise ConnectionError("RabbitMQ has closed the channel, or a queue was deleted.")

    app.steps["worker"].add(Watch)
    hostname = f"{app.main}-{os.getpid()}@{socket.gethostname()}"
    setup_worker_optimizations(app, hostname)
    WorkController(
        app,
        hostname,
        pool="threads",
        concurrency=core.concurrency,
        consumer_cls=Guarded,
        without_mingle=True,
        without_gossip=True,
    ).start()
