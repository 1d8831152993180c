"""Running a bridged message with Celery's own request and tracer, and telling Celery of the ends that it misses."""

import os
import signal
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Celery, signals, states
from celery.app import trace
from celery.app.task import Context
from celery.exceptions import NotRegistered, SoftTimeLimitExceeded, TaskError, WorkerLostError
from celery.utils.imports import symbol_by_name
from celery.utils.nodenames import default_nodename
from celery.worker.strategy import hybrid_to_proto2
from kombu import Message, serialization

from unijob.adapter import Ending, Failure, Native, Stop, TaskResult, TaskRun
from unijob_celery import native
from unijob_celery.stored import StoredMessage

_REASONS = {Stop.EXPIRED: "expired", Stop.REVOKED: "revoked", Stop.TERMINATED: "terminated"}

_around_body: ContextVar[Callable[[Callable[[], Any]], Any] | None] = ContextVar("unijob.around_body", default=None)


def request_for(app: Celery, stored: StoredMessage, **callbacks: Any) -> Any:
    """The worker's handle on the message, of the task's own class. Raises if the host would not accept the message."""
    message = _as_delivered(app, stored)
    options = {}
    if "task" not in message.headers or isinstance(message.payload, dict):  # protocol 1
        body, headers, decoded, utc = hybrid_to_proto2(message, message.payload)
        options = {"body": body, "headers": headers, "decoded": decoded, "utc": utc}
    task = app.tasks[options.get("headers", message.headers)["task"]]
    request_class = symbol_by_name(task.Request)
    return request_class(message, app=app, task=task, hostname=default_nodename(None), **options, **callbacks)


def fields_of(app: Celery, stored: StoredMessage) -> dict[str, Any]:
    """The message's name, id and options. Protocol 1 has them in its body."""
    return stored.headers if "task" in stored.headers else dict(_as_delivered(app, stored).payload)


def _as_delivered(app: Celery, stored: StoredMessage) -> Any:
    return Message(
        stored.body,
        content_type=stored.content_type,
        content_encoding=stored.content_encoding,
        headers=stored.headers,
        properties={"priority": 0, **stored.properties},
        delivery_info={
            "exchange": stored.exchange,
            "routing_key": stored.routing_key,
            "redelivered": stored.redelivered,
        },
        accept=serialization.prepare_accept_content(app.conf.accept_content),
    )


def run(app: Celery, stored: StoredMessage, task_run: TaskRun) -> TaskResult:
    """Do what Celery's worker and its pool do with a message, in this one process."""
    if task_run.taken_over:
        name = fields_of(app, stored)["task"]
        if name not in app.tasks:
            app.task(name=name, shared=False, lazy=False)(_stand_in)
    if task_run.redelivered:
        stored = replace(stored, redelivered=True)
    requeued: list[bool] = []
    request = request_for(app, stored, on_reject=lambda logger, errors, requeue: requeued.append(requeue))
    task = request.task
    signals.task_received.send(sender=app, request=request)
    request.on_accepted(os.getpid(), time.monotonic())
    _wrap_the_body(task)
    token = _around_body.set(partial(_call_body, task_run, request, stored))
    try:
        value, info, seconds, shown = trace.trace_task(
            task, request.id, request.args, request.kwargs, _fields(request), hostname=request.hostname, app=app
        )
    finally:
        _around_body.reset(token)
    if info is None:
        request.on_success((False, shown, seconds))
        return TaskResult(Ending.SUCCEEDED, value)
    request.on_success((True, value, seconds))  # this is Celery's name for any end of a run; True means "failed"
    error = _error_in(info, value)
    if any(requeued):
        return TaskResult(Ending.REQUEUED, content=replace(stored, redelivered=True).dumps())
    if info.state == states.IGNORED:
        return TaskResult(Ending.EXPECTED)
    if info.state == states.FAILURE and isinstance(error, task.throws or ()):
        return TaskResult(Ending.EXPECTED, error=error)
    return TaskResult(Ending.FAILED, error=error)


def _stand_in(*args: object, **kwargs: object) -> None:
    """The function of a task that has been removed for a job. The task gives that job a request and a result."""


def _fields(request: Any) -> dict[str, Any]:
    """What the task sees as `self.request`."""
    canvas = dict.fromkeys(["callbacks", "errbacks", "chain", "chord"])
    embedded = request.body[2] if isinstance(request.body, tuple | list) else request.message.payload[2]
    return {**canvas, **request.request_dict, **(embedded or {}), "is_eager": False}


def _error_in(info: Any, exception_info: Any) -> BaseException:
    """The task's own error. For a retry, that is the one which led to it."""
    error: BaseException = info.retval
    if info.state == states.RETRY and isinstance(getattr(error, "exc", None), BaseException):
        error = error.exc  # type: ignore[attr-defined]
    if error.__traceback__ is None:  # the tracer has cleared it
        error.add_note(str(exception_info.traceback))
    return error


def _soft_limit(request: Any) -> float | None:
    _, given = request.time_limits
    seconds: float | None = given or request.task.soft_time_limit or request.app.conf.task_soft_time_limit
    return seconds


def _wrap_the_body(task: Any) -> None:
    """Celery has no signal between a task's function and its callbacks, and a soft limit must not hit those."""
    if hasattr(task.run, "unijob_wrapped"):
        return
    body = task.run

    @wraps(body)
    def run(*args: Any, **kwargs: Any) -> Any:
        around = _around_body.get()
        if around is None:
            return body(*args, **kwargs)
        token = _around_body.set(None)  # a task that this one calls directly is a part of it
        try:
            return around(partial(body, *args, **kwargs))
        finally:
            _around_body.reset(token)

    run.unijob_wrapped = True  # type: ignore[attr-defined]
    task.run = run
    task.__trace__ = None  # a tracer holds on to the function


def _call_body(task_run: TaskRun, request: Any, stored: StoredMessage, body: Callable[[], Any]) -> Any:
    soft_limit = _soft_limit(request)

    def call() -> Any:
        if task_run.taken_over:
            ties = native.ties(_fields(request))
            as_job = Native(name=request.type, id=request.id, args=request.args, kwargs=request.kwargs, ties=ties)
            return task_run.run_as_job(as_job, stored.dumps())
        if not soft_limit:
            return body()
        began = time.monotonic()
        try:
            return task_run.raising_after(soft_limit, SoftTimeLimitExceeded, body)
        finally:
            if time.monotonic() - began >= soft_limit:
                request.on_timeout(True, soft_limit)

    return task_run.call_own_code(call)


def tell(app: Celery, stored: StoredMessage, stop: Stop, error: Failure | None) -> None:
    """Store the state, call the errbacks and send the signals, as Celery's worker does for such an end."""
    if stop is Stop.UNKNOWN:
        _tell_unknown(app, stored)
        return
    try:
        request = request_for(app, stored)
    except Exception:  # Celery's worker stores nothing for a message that it cannot decode
        return
    task = request.task
    if stop in _REASONS:
        context = Context(_fields(request))
        terminated = stop is Stop.TERMINATED
        task.backend.mark_as_revoked(request.id, _REASONS[stop], request=context, store_result=request.store_errors)
        signum = signal.SIGTERM if terminated else None
        signals.task_revoked.send(
            task, request=context, terminated=terminated, signum=signum, expired=stop is Stop.EXPIRED
        )
    elif stop is Stop.TIMED_OUT:
        request.on_timeout(False, request.time_limits[0] or task.time_limit or app.conf.task_time_limit)
    else:
        # For a lost worker, Celery would send some tasks again. This end is final.
        would_rerun = task.acks_late or getattr(task, "retry_on_worker_lost", False)
        kind = WorkerLostError if stop is Stop.KILLED and not would_rerun else TaskError
        request.acknowledge()
        try:
            raise kind(str(error))
        except kind:
            request.on_failure(ExceptionInfo())


def _tell_unknown(app: Celery, stored: StoredMessage) -> None:
    message = _as_delivered(app, stored)
    fields = fields_of(app, stored)
    error = NotRegistered(fields["task"])
    embedded = message.payload[2] if fields is stored.headers else {}
    app.backend.mark_as_failure(fields["id"], error, request=Context({**fields, **(embedded or {})}))
    signals.task_unknown.send(sender=app, message=message, exc=error, name=fields["task"], id=fields["id"])


def is_in_a_chord(app: Celery, stored: StoredMessage) -> bool:
    """A task that fails also fails the rest of its chain, whose last link may be a chord's member."""
    try:
        fields = _fields(request_for(app, stored))
    except Exception:
        return False
    return bool(fields["chord"] or any(link.get("options", {}).get("chord") for link in fields["chain"] or ()))
