"""The tasks by which a host's Celery runs jobs: unijob's own, and those that jobs adopt."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from billiard import current_process
from celery import Celery
from kombu import serialization

from unijob.adapter import (
    DEFAULT_QUEUE,
    Adapter,
    CrashCounter,
    Native,
    convert,
    deliver,
    deliver_native,
    job_names,
    surviving_sigterm,
    with_message_headers,
)
from unijob_celery import headers, native
from unijob_celery.answer import answering
from unijob_celery.compat import trace_anew
from unijob_celery.message import TASK
from unijob_celery.spawning import running_app
from unijob_celery.watchdog import watchdog

# Set last of all, since a host's `task_annotations` would override a decorator's options.
_FLAGS = {
    "acks_late": True,
    "acks_on_failure": True,
    "acks_on_timeout": True,
    "reject_on_worker_lost": True,
    "retry_on_worker_lost": False,
    "rate_limit": None,
    "time_limit": None,
    "soft_time_limit": None,
    "Request": "unijob_celery.request:JobRequest",
}
# While an adopted task is declared, these go on applying to its own messages.
_KEPT = ("rate_limit", "time_limit", "soft_time_limit", "ignore_result", "track_started")
_NO_RESULTS = {"ignore_result": True, "store_errors_even_if_ignored": False}


class Tasks:
    def __init__(self, app: Celery, adapter: Adapter, stopping: Callable[[], bool]) -> None:
        self._app = app
        self.adapter = adapter
        self._stopping = stopping
        self._crashes = CrashCounter(adapter)

        def run(task: Any, payload: str) -> None:
            request = vars(task.request)
            payload = with_message_headers(payload, headers.of_request(request))
            redelivered = _is_redelivered(request)
            with answering(), self._counting_crashes(payload, redelivered=redelivered) as crashes:
                delivery = partial(deliver, adapter, payload, DEFAULT_QUEUE, crashes=crashes, redelivered=redelivered)
                self._deliver(delivery)

        self._register(TASK, run, _FLAGS | _NO_RESULTS)

    def adopt(self, **signal: object) -> None:
        """Take the place of each task that has a job's name. A caller that waits for its result still gets one."""

        def run(task: Any, /, *args: Any, **kwargs: Any) -> object:
            call = _native(task.name, task.request.id, args, kwargs, vars(task.request))
            message = partial(self._as_bytes, (task.name, args, kwargs))
            delivery = partial(deliver_native, self.adapter, call, message)
            if call.ties:
                return self._deliver(delivery)
            redelivered = _is_redelivered(vars(task.request))
            counting = self._counting_crashes(call.id, redelivered=redelivered)
            with answering(retries_fail=True), counting as crashes:  # a caller may be waiting for this run's result
                return self._deliver(partial(delivery, crashes=crashes, redelivered=redelivered))

        app = running_app(self._app)
        for name in job_names():
            if hasattr(app.tasks.get(name), "unijob_tasks"):  # a forked child inherits what its parent has adopted
                continue
            old = app.tasks.pop(name, None)
            kept = {option: getattr(old, option) for option in _KEPT} if old else {}
            self._register(name, run, _FLAGS | kept)
            trace_anew(app, name)

    def payload(self, request: Any) -> str | None:
        """Give the envelope behind a worker's request, or None for a task that stays Celery's own."""
        if request.type == TASK:
            return with_message_headers(str(request.args[0]), headers.of_request(request.request_dict))
        body = request.message.payload
        # In protocol 1 the body holds all fields. In protocol 2, its third part holds the chain and the callbacks.
        fields = body if isinstance(body, dict) else (body[2] or {})
        call = _native(request.type, request.id, request.args, request.kwargs, request.request_dict | fields)
        return None if call.ties else convert(call).dumps()

    def _counting_crashes(self, message: str, *, redelivered: bool) -> AbstractContextManager[int]:
        """A prefork pool reports a dead child. When the whole worker dies, its messages merely come back."""
        return self._crashes.counting(message, redelivered=True) if redelivered else nullcontext(0)

    def _deliver(self, call: Callable[..., object]) -> object:
        in_a_child = current_process().name != "MainProcess"
        own_watchdog = watchdog if in_a_child else None  # in the main process, it would kill the whole worker
        with surviving_sigterm(in_a_child=in_a_child) as signalled:
            return call(stopping=lambda: self._stopping() or signalled(), watchdog=own_watchdog)

    def _as_bytes(self, call: object) -> bytes:
        """Encode a call that cannot become a job, for the failed set."""
        _, _, data = serialization.dumps(call, self._app.conf.task_serializer)
        return data.encode() if isinstance(data, str) else bytes(data)

    def _register(self, name: str, function: Callable[..., object], flags: dict[str, Any]) -> None:
        class Base(self._app.Task):  # type: ignore[name-defined]
            unijob_tasks = self
            autoretry_for = ()  # a host's base class may have set it

            @classmethod
            def on_bound(cls, app: Celery) -> None:
                for flag, value in flags.items():
                    setattr(cls, flag, value)

        self._app.task(name=name, base=Base, bind=True, shared=False, typing=False)(function)


def _is_redelivered(request: dict[str, Any]) -> bool:
    if (request.get("delivery_info") or {}).get("redelivered"):
        return True
    try:
        attributes = request["properties"]["delivery_info"]["sqs_message"]["Attributes"]
        return int(attributes["ApproximateReceiveCount"]) > 1
    except (LookupError, TypeError):  # it is not from SQS
        return False


def _native(name: str, id: str | None, args: Any, kwargs: Any, fields: dict[str, Any]) -> Native:
    """A task that is called as a function has no id, and its caller waits for its value."""
    ties = native.ties(fields) if id else "is called directly"
    return Native(name=name, id=id or "direct", args=args, kwargs=kwargs, ties=ties, headers=headers.of_request(fields))
