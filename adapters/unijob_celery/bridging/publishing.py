"""Catching a task's message where Celery hands it to kombu, after its routers and signals have had their say."""

from collections.abc import Mapping
from typing import Any

from celery import Celery, signals
from kombu import Producer, compression, pools, serialization
from kombu.exceptions import KombuError, OperationalError

from unijob.adapter import Bridging, TaskMessage
from unijob.errors import BrokerError, ConfigurationError, EnqueueError
from unijob_celery import native, stored
from unijob_celery.bridging import routes
from unijob_celery.compat import wrap_task_sender
from unijob_celery.host import our_name
from unijob_celery.message import TASK
from unijob_celery.stored import StoredMessage

RPC_IS_REFUSED = (
    "The result backend rpc:// sends results through Celery's broker, which the bridge replaces. "
    "Set result_backend to Redis or a database."
)


class NotSent(EnqueueError, OperationalError):
    """It is also the error that Celery raises when its broker is down, which the host's code may catch."""


def uses_rpc(app: Celery) -> bool:
    return str(app.conf.result_backend).partition(":")[0] == "rpc"


def intercept(app: Celery, bridging: Bridging) -> None:
    def send_task(name: str, *args: Any, **options: Any) -> Any:
        if _is_another_broker(app, options.get("connection")):
            options["producer"] = _ToAnotherBroker(options.pop("connection"), auto_declare=False)
        elif uses_rpc(app) and name != TASK and not bridging.is_native(name):  # it connects before the send
            raise ConfigurationError(RPC_IS_REFUSED)
        return type(app).send_task(app, name, *args, **options)

    def send_task_message(send: Any, producer: Any, name: str, message: Any, **options: Any) -> Any:
        is_a_job = name == TASK  # on its way to this app's attached adapter
        if is_a_job or isinstance(producer, _ToAnotherBroker) or bridging.is_native(name):
            return send(producer, name, message, **options)
        without_event = message._replace(sent_event=None)  # nobody listens on the old broker
        try:
            return send(_ToUnijob(app, bridging, producer), name, without_event, **options)
        except EnqueueError as error:
            raise NotSent(str(error)) from error.__cause__

    def do_not_connect(sender: Any, **details: object) -> None:
        """Beat would wait for the old broker. A producer that is not connected yet does so when it is used."""
        if sender.app is app:
            sender.scheduler.producer = app.amqp.Producer(app.connection_for_write(), auto_declare=False)

    app.send_task = send_task
    wrap_task_sender(app, send_task_message)
    signals.beat_init.connect(do_not_connect, weak=False, dispatch_uid=f"unijob-bridge-{id(app)}")


class _ToAnotherBroker(Producer):
    """The bridge replaces the app's own broker. A call that names another, such as another service's, goes there."""


def _is_another_broker(app: Celery, connection: Any) -> bool:
    if connection is None:
        return False
    own = app.connection_for_write()
    addresses = [app.connection_for_write(url).as_uri() for url in own.alt]
    return connection.as_uri() not in [own.as_uri(), *addresses]


class _ToUnijob:
    """It stands in for kombu's producer."""

    def __init__(self, app: Celery, bridging: Bridging, producer: Producer) -> None:
        self._app = app
        self._bridging = bridging
        self.connection = producer.connection

    def publish(self, body: Any, *, exchange: Any, routing_key: str, headers: dict[str, Any], **options: Any) -> None:
        content_type, content_encoding, data = serialization.dumps(body, options["serializer"])
        if options["compression"]:
            data, headers["compression"] = compression.compress(data, options["compression"])
        if isinstance(body, dict):  # protocol 1
            fields, args, kwargs = body, body["args"], body["kwargs"]
        else:
            fields, (args, kwargs, _) = headers, body
        exchange = getattr(exchange, "name", exchange)
        message = StoredMessage(
            body=data,
            content_type=content_type,
            content_encoding=content_encoding,
            headers=headers,
            properties=stored.kept_properties(options),
            queue=routes.queue_for(self._app, fields["task"], exchange, routing_key, options["declare"] or ()),
            exchange=exchange,
            routing_key=routing_key,
        )
        self._bridging.send(describe(self._app, message, fields), args, kwargs)


def describe(app: Celery, message: StoredMessage, fields: Mapping[str, Any]) -> TaskMessage:
    """`fields` are the message's headers, or in protocol 1 its body."""
    priority, has_priority = routes.priority_for(app, message.queue, message.properties.get("priority"))
    hard_limit, _ = fields.get("timelimit") or (None, None)
    return TaskMessage(
        name=fields["task"],
        id=str(fields["id"]),
        content=message.dumps(),
        queue=our_name(app, message.queue),
        priority=priority,
        has_priority=has_priority,
        due=native.due(app, fields),
        expires=native.due(app, fields, "expires"),
        timeout=hard_limit,
        attempt=(fields.get("retries") or 0) + 1,
    )


def publish_natively(app: Celery, message: StoredMessage) -> None:
    """Put it on its queue, and wait for RabbitMQ's confirm, since the job is deleted once this returns."""
    connection = app.connection_for_write(transport_options={"confirm_publish": True})
    try:
        with pools.producers[connection].acquire(block=True) as producer:
            producer.publish(
                message.body,
                exchange="",
                routing_key=message.queue,
                declare=[app.amqp.queues[message.queue]],
                content_type=message.content_type,
                content_encoding=message.content_encoding,
                headers=dict(message.headers),
                delivery_mode=2,
                retry=True,
                retry_policy={"max_retries": 1},
                **message.properties,
            )
    except (KombuError, OSError, *connection.connection_errors, *connection.channel_errors) as error:
        raise BrokerError(f"Celery's broker, {connection.as_uri()}, failed ({type(error).__name__}).") from error
