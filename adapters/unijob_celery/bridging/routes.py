"""What Celery's broker made of a message's exchange, routing key and priority."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from celery import Celery
from celery.app.routes import MapRoute, prepare
from kombu.common import Broadcast
from kombu.transport.virtual.exchange import TopicExchange

from unijob.adapter import DEFAULT_PRIORITY, DEFAULT_QUEUE, PRIORITIES
from unijob.errors import UnsupportedOption
from unijob_celery.host import our_name

_REDIS_STEPS = (0, 3, 6, 9)
# On quorum queues, Celery sends a delayed task here, with 28 binary digits of the delay before its routing key.
_DELAYED_EXCHANGE, _DELAY_DIGITS = "celery_delayed_27", 28

_drivers: WeakKeyDictionary[Celery, str] = WeakKeyDictionary()


def queue_for(app: Celery, task: str, exchange: str, routing_key: str, declared: Iterable[Any]) -> str:
    """Celery's name for the one queue that the broker would have put the message on."""
    if not exchange:
        return routing_key
    any_exchange = exchange == _DELAYED_EXCHANGE
    if any_exchange:
        routing_key = routing_key.split(".", _DELAY_DIGITS)[-1]
    found = set()
    for queue in [*app.amqp.queues.values(), *declared]:
        for binding in getattr(queue, "bindings", None) or [queue]:
            bound_to = getattr(binding, "exchange", None)
            if bound_to and (any_exchange or bound_to.name == exchange) and _matches(binding, routing_key):
                found.add(None if isinstance(queue, Broadcast) else queue.name)
    if len(found) != 1 or None in found:
        reaches = "every worker" if None in found else f"{len(found)} of the queues in task_queues"
        raise UnsupportedOption(
            f"{task}: its route, by the exchange {exchange!r}, reaches {reaches}, and a bridged task waits on exactly "
            "one queue. Give it queue=, or route it natively."
        )
    return str(found.pop())


def _matches(binding: Any, routing_key: str) -> bool:
    if binding.exchange.type == "fanout":
        return True
    if binding.exchange.type == "topic":
        topics = TopicExchange(None)
        table = [topics.prepare_bind("queue", binding.exchange.name, binding.routing_key, None)]
        return bool(topics.lookup(table, binding.exchange.name, routing_key, None))
    return bool(binding.routing_key == routing_key)


def is_broadcast(app: Celery, queue: str) -> bool:
    return isinstance(app.amqp.queues.get(queue), Broadcast)


def has_router_functions(app: Celery) -> bool:
    routers = prepare(app.conf.task_routes)
    return not all(isinstance(router, MapRoute) for router in routers)


def queues_of_beat(app: Celery) -> list[str]:
    """List Celery's names for the queues that the entries of `beat_schedule` name."""
    named = [(entry.get("options") or {}).get("queue") for entry in (app.conf.beat_schedule or {}).values()]
    return [queue for queue in named if isinstance(queue, str)]


def queue_of_task(app: Celery, task: Any) -> str:
    """Our name for the queue of a call without arguments. A router that needs them is asked at each call anyway."""
    try:
        options = {"queue": task.queue} if getattr(task, "queue", None) else {}
        queue = app.amqp.router.route(options, task.name, (), {}, task).get("queue")
    except Exception:
        return DEFAULT_QUEUE
    if queue is None or isinstance(queue, Broadcast):
        return DEFAULT_QUEUE
    return our_name(app, queue.name)


def priority_of_task(app: Celery, task: Any) -> int:
    priority, is_given = priority_for(app, app.conf.task_default_queue, task.priority)
    return priority if is_given else DEFAULT_PRIORITY


def has_priorities(app: Celery) -> bool:
    return any(len(_levels(app, queue)) > 1 for queue in [app.conf.task_default_queue, *app.amqp.queues])


def priority_for(app: Celery, queue: str, given: int | None) -> tuple[int, bool]:
    """Our priority, in the order that the host's had, and whether it differs from that of a task without one.

    A task without one comes as near to our default as the number of levels allows.
    """
    levels = _levels(app, queue)
    unset = _rank(app, levels, app.conf.task_default_priority)
    rank = _rank(app, levels, given)
    if len(levels) > len(PRIORITIES):
        return rank * len(PRIORITIES) // len(levels), rank != unset
    first = min(max(DEFAULT_PRIORITY - unset, 0), len(PRIORITIES) - len(levels))
    return first + rank, rank != unset


def _levels(app: Celery, queue: str) -> Sequence[int]:
    """The lowest priority of each level that the broker told apart, in rising order."""
    driver = _driver(app)
    if driver == "redis":
        return list(app.conf.broker_transport_options.get("priority_steps") or _REDIS_STEPS)
    if driver != "amqp":
        return [0]
    known = app.amqp.queues.get(queue)
    arguments = getattr(known, "queue_arguments", None) or {}
    most = arguments.get("x-max-priority") or getattr(known, "max_priority", None) or app.conf.task_queue_max_priority
    return range((most or 0) + 1)


def _rank(app: Celery, levels: Sequence[int], priority: int | None) -> int:
    """How many levels come before it. Redis serves the lowest number first, and RabbitMQ the highest."""
    level = max(bisect(levels, int(priority or 0)) - 1, 0)
    return level if _driver(app) == "redis" else len(levels) - 1 - level


def _driver(app: Celery) -> str:
    if app not in _drivers:
        _drivers[app] = app.connection_for_write().transport.driver_type  # it does not connect
    return _drivers[app]
