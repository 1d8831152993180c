"""A host's Celery settings, as all its brokers need them.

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


# This is our name for a host's queue that is named "default", and is not its default queue.
_OTHER_DEFAULT = "celery:default"


def queue_name(app: Celery, queue: str) -> str:
    """Turn our name for a queue into Celery's."""
    if queue == DEFAULT_QUEUE:
        return str(app.conf.task_default_queue)
    if queue == _OTHER_DEFAULT:
        return DEFAULT_QUEUE
    return queue


def our_name(app: Celery, name: str) -> str:
    """Turn Celery's name for a queue into ours."""
    if name == app.conf.task_default_queue:
        return DEFAULT_QUEUE
    if name == DEFAULT_QUEUE:
        return _OTHER_DEFAULT
    return name


def hosts_queues(app: Celery) -> list[str]:
    """List Celery's names for the queues that its settings and its loaded tasks name."""
    named = []
    routes = app.conf.task_routes
    if isinstance(routes, Mapping):  # a router function cannot be asked for all its queues
        for route in routes.values():
            named.append(route.get("queue") if isinstance(route, Mapping) else route)
    named += [getattr(task, "queue", None) for task in app.tasks.values()]
    return [*app.amqp.queues, *(each for each in named if isinstance(each, str))]


def namespace(app: Celery) -> str:
    return f"unijob-attached.celery.{app.conf.task_default_queue}"


def nodes(app: Celery, connection: Any, **options: Any) -> list[Any]:
    """Make a connection for each of the host's failover URLs. Sentinel's URLs are all of one broker."""
    if connection.transport_cls == "sentinel" or not connection.alt:
        return [app.connection_for_write(**options)]
    return [app.connection_for_write(url, **options) for url in connection.alt]


def capabilities_of(app: Celery, queue: str, *, priority: bool, fix: str) -> Capabilities:
    """`fix` says how the host could get priorities."""
    return Capabilities(
        queue=app.conf.task_create_missing_queues or queue_name(app, queue) in app.amqp.queues,
        usual_worker_reads=queue == DEFAULT_QUEUE or queue_name(app, queue) in _task_queues(app),
        priority=priority,
        timeout=TimeoutLevel.PYTHON,  # the pool is chosen on the worker's command line
        supplied=_SUPPLIED,
        fixes={"queue": f"Add {queue!r} to task_queues, or turn task_create_missing_queues on.", "priority": fix},
    )


def _task_queues(app: Celery) -> list[str]:
    """Name the queues that a worker reads without -Q. `app.amqp.queues` also gains each one that is sent to."""
    listed = app.conf.task_queues or ()
    return [each if isinstance(each, str) else each.name for each in listed]


def render_for(app: Celery, envelope: Envelope) -> message.Rendered:
    described = message.describe(envelope)
    return message.render(described, app.conf.task_serializer)
