"""Which adapter stands behind each of kombu's transports, and which transports are refused."""

from importlib import import_module

from celery import Celery

from unijob.adapter import Adapter
from unijob.errors import ConfigurationError

_ON_ANY_BROKER = ("host_on_any", "HostOnAnyBroker")

# By kombu's `driver_type`. On each of these, a send returns only once the message is stored.
_ADAPTERS = {
    "redis": ("host_on_redis", "HostOnRedis"),
    "amqp": ("host_on_rabbitmq", "HostOnRabbitMQ"),
    "sqs": ("host_on_sqs", "HostOnSQS"),
    "pgmq": _ON_ANY_BROKER,
    "zookeeper": _ON_ANY_BROKER,
    "consul": _ON_ANY_BROKER,
    "etcd": _ON_ANY_BROKER,
    "pyro": _ON_ANY_BROKER,
    "filesystem": _ON_ANY_BROKER,
    "memory": _ON_ANY_BROKER,
}

_UNCONFIRMED = "kombu does not wait for its answer to a send, so a job could be lost"
_UNSUPPORTED = "unijob does not support that transport"

# By the scheme of the broker's URL, so that the refusal needs none of their client libraries.
_REFUSED = {
    "gcpubsub": ("Google Pub/Sub", _UNCONFIRMED),
    "confluentkafka": ("Kafka", _UNCONFIRMED),
    "kafka": ("Kafka", _UNCONFIRMED),
    "azureservicebus": ("Azure Service Bus", _UNSUPPORTED),
    "azurestoragequeues": ("Azure Storage Queues", _UNSUPPORTED),
    "sqla": ("SQLAlchemy", _UNSUPPORTED),
    "sqlalchemy": ("SQLAlchemy", _UNSUPPORTED),
    "mongodb": ("MongoDB", _UNSUPPORTED),
}


def adapter_for(app: Celery) -> Adapter:
    """Make the adapter for the app's broker. Each is in a module that imports only its own broker's client."""
    scheme = _scheme(app)
    if scheme in _REFUSED:
        raise _refusal(*_REFUSED[scheme])
    connection = app.connection_for_write()
    transport = connection.transport
    if transport.driver_type not in _ADAPTERS:
        raise _refusal(f"the transport {type(transport).__module__}", _UNSUPPORTED)
    module, name = _ADAPTERS[transport.driver_type]
    adapter: Adapter = getattr(import_module(f"unijob_celery.{module}"), name)(app, connection)
    return adapter


def _scheme(app: Celery) -> str:
    """Of `sqla+postgresql://` it is `sqla`, and of a list of failover URLs it is the first one's."""
    if isinstance(app.conf.broker_transport, str):
        return app.conf.broker_transport
    url = app.conf.broker_write_url or ""
    first = url if isinstance(url, str) else url[0]
    return first.partition("://")[0].partition("+")[0]


def _refusal(broker: str, reason: str) -> ConfigurationError:
    return ConfigurationError(
        f"CeleryAdapter cannot send jobs through {broker}: {reason}. Attach to an app on Redis, RabbitMQ or Amazon "
        "SQS, or give configure a URL for the jobs, such as celery+redis://localhost:6379/0."
    )
