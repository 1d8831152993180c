"""Celery's and kombu's private names, and what differs between their versions."""

from collections.abc import Callable
from functools import cache
from typing import Any

from celery import Celery
from celery.app.trace import build_tracer
from celery.utils.imports import symbol_by_name
from celery.worker import request

DELAY_QUEUES = [f"celery_delayed_{level}" for level in range(28)]
"""From 5.5 on, kombu can keep a host's own delayed tasks in these queues on RabbitMQ."""


class RequestWithoutHostsLimits(request.Request):
    """The pool fills in the host's time limits where a task has none, and no public value means "none"."""

    _result_reference = None

    @property
    def _apply_result(self) -> Any:
        return self._result_reference

    @_apply_result.setter
    def _apply_result(self, reference: Any) -> None:
        self._result_reference = reference
        result: Any = reference() if reference else None
        if hasattr(result, "_soft_timeout"):
            hard, soft = self.time_limits  # an adopted task keeps its own
            result._timeout = hard or self.task.time_limit
            result._soft_timeout = soft or self.task.soft_time_limit


def sqs_name(queue: str) -> str:
    """Give the name that kombu gives a queue on SQS. Its own method for this needs a connection."""
    from kombu.transport.SQS import CHARS_REPLACE_TABLE

    stem = queue.removesuffix(".fifo")
    return stem.translate(CHARS_REPLACE_TABLE) + queue[len(stem) :]


def wrap_task_sender(app: Celery, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(send, producer, name, message, **options)` called in the place of Celery's `send`.

    Celery's own is made only at the first send, since making it reads the settings, which may not be there yet.
    """
    amqp = app.amqp
    make = cache(amqp._create_task_sender)
    amqp.send_task_message = lambda *args, **options: wrapper(make(), *args, **options)


def replace_control(app: Celery, extend: Callable[[type], type]) -> None:
    """`control_cls` is read once, when `app.control` is first used."""
    app.control_cls = extend(symbol_by_name(app.control_cls))
    vars(app).pop("control", None)


def trace_anew(app: Celery, name: str) -> None:
    """A worker runs a task by the tracer that it built at its start."""
    app.tasks[name].__trace__ = build_tracer(name, app.tasks[name], app.loader, app=app)


def redis_transport_like(pool: Any) -> type:
    """Make a kombu transport with that redis-py pool's settings. It gets a pool of its own, which it disconnects."""
    from kombu.transport.redis import Channel, Transport

    class OnOurServer(Channel):
        def _get_pool(self, asynchronous: bool = False) -> Any:
            self.keyprefix_fanout = Channel.keyprefix_fanout.format(db=pool.connection_kwargs.get("db", 0))
            return type(pool)(pool.connection_class, pool.max_connections, **pool.connection_kwargs)

    return type("Redis", (Transport,), {"Channel": OnOurServer})
