"""A host's Celery settings, as both brokers need them.

Messages go straight to the named queue, so `task_routes` does not apply. Delayed ones are held by unijob: Celery's
wait in a worker, where a visibility timeout duplicates them and a consumer timeout stops the worker.
"""

from collections.abc import Mapping
from typing import Any

from celery import Celery

from unijob.adapter import (
    DEFAULT_QUEUE,
    Capabilities,
    Envelope,
    TimeoutLevel,
)
from unijob_celery import message

_SUPPLIED = frozenset({"delay", "timeout", "retry"})


# For a host's queue that is named "default", and is not its default queue.
_OTHER_DEFAULT = "celery:default"


def queue_name(app: Celery, queue: str) -> str:
    return str({DEFAULT_QUEUE: app.conf.task_default_queue, _OTHER_DEFAULT: DEFAULT_QUEUE}.get(queue, queue))


def hosts_queues(app: Celery) -> list[str]:
    """Celery's names for those that its settings and its loaded tasks name."""
    routes = app.conf.task_routes
    targets = routes.values() if isinstance(routes, Mapping) else ()  # a router function cannot be asked for all
    named = [each.get("queue") if isinstance(each, Mapping) else each for each in targets]
    named += [getattr(task, "queue", None) for task in app.tasks.values()]
    return [*app.amqp.queues, *(each for each in named if isinstance(each, str))]


def our_name(app: Celery, name: str) -> str:
    return {DEFAULT_QUEUE: _OTHER_DEFAULT, app.conf.task_default_queue: DEFAULT_QUEUE}.get(name, name)


def namespace(app: Celery) -> str:
    return f"unijob-attached.celery.{app.conf.task_default_queue}"


def nodes(app: Celery, connection: Any, **options: Any) -> list[Any]:
    """A connection for each of the host's failover URLs. Sentinel's are one broker."""
    urls = [None] if connection.transport_cls == "sentinel" else connection.alt or [None]
    return [app.connection_for_write(url, **options) for url in urls]


def capabilities_of(app: Celery, queue: str, *, priority: bool, fix: str) -> Capabilities:
    return Capabilities(
        queue=app.conf.task_create_missing_queues or queue_name(app, queue) in app.amqp.queues,
        priority=priority,
        timeout=TimeoutLevel.PYTHON,  # the pool is chosen on the worker's command line
        supplied=_SUPPLIED,
        fixes={"queue": f"Add {queue!r} to task_queues, or turn task_create_missing_queues on.", "priority": fix},
    )


def render_for(app: Celery, envelope: Envelope) -> message.Rendered:
    described = message.describe(envelope)
    return message.render(described, app.conf.task_serializer)
