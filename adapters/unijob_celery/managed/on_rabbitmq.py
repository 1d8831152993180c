"""`celery+amqp://`."""

from functools import partial
from typing import Any

from kombu import Connection

from unijob.adapter import BackendURL, Envelope, Worker
from unijob_celery import message
from unijob_celery.managed.reading import read_on_rabbitmq
from unijob_engine.loop import serve
from unijob_engine.rabbitmq.address import Address
from unijob_engine.rabbitmq.consumer import AmqpConsumer
from unijob_engine.rabbitmq.engine import RabbitMQEngine
from unijob_engine.timeouts import CONNECT_TIMEOUT


def from_url(url: BackendURL, prefix: str | None) -> RabbitMQEngine:
    return RabbitMQEngine(url, prefix, _format, _work)


def _format(envelope: Envelope, queue: str) -> message.Rendered:
    return message.render(message.describe(envelope))


def _work(engine: RabbitMQEngine, worker: Worker) -> None:
    from unijob_celery.managed.events import EventReporter  # only a worker needs it, and it is slow to import

    reporter = EventReporter(engine.namespace, partial(_connect_for_events, engine.address))
    serve(AmqpConsumer(engine, worker), read_on_rabbitmq, reporter)


def _connect_for_events(at: Address) -> Any:
    # Left to choose, py-amqp picks EXTERNAL wherever the server offers it, even with no certificate to show.
    has_certificate = isinstance(at.tls, dict) and at.tls.get("certfile")
    login_method = at.login_method or (None if has_certificate else "PLAIN")
    return Connection(
        f"[{at.host}]" if ":" in at.host else at.host,
        at.user,
        at.password,
        at.vhost,
        at.port,
        ssl=at.tls,
        transport="pyamqp",
        login_method=login_method,
        connect_timeout=CONNECT_TIMEOUT,
    )
