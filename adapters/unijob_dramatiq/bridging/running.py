"""Running a bridged message between the calls that Dramatiq's worker makes of the middleware."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import dramatiq
from dramatiq import Broker, MessageProxy
from dramatiq.common import current_millis, q_name
from dramatiq.errors import ActorNotFound, DramatiqError
from dramatiq.middleware import Retries, SkipMessage, TimeLimitExceeded

from unijob.adapter import Ending, Failure, Stop, TaskResult, TaskRun
from unijob.errors import JobCancelled
from unijob_dramatiq import native

log = logging.getLogger("unijob")


def begun_anew(message: Any) -> Any:
    """Give the message with all of its retries before it, and with no age."""
    for option in ("retries", "traceback", "requeue_timestamp", "eta"):
        message.options.pop(option, None)
    return message.copy(message_timestamp=current_millis())


def as_delivered(message: Any) -> Any:
    """Give the message as it would have come out of Dramatiq's delay queue."""
    if "eta" in message.options:
        message = message.copy(queue_name=q_name(message.queue_name))
        del message.options["eta"]
    return MessageProxy(message)


def run(broker: Broker, message: Any, task_run: TaskRun) -> TaskResult:
    body = _body(broker, message, task_run)
    try:
        result = _process(broker, message, body, task_run)
        answer = "nack" if message.failed else "ack"
        broker.emit_before(answer, message)
        broker.emit_after(answer, message)
        return result
    finally:
        message.clear_exception()  # a cycle, which would keep the arguments in memory


def _body(broker: Broker, message: Any, task_run: TaskRun) -> Callable[[], object]:
    name = message.actor_name
    if not task_run.taken_over:
        return lambda: broker.get_actor(name)(*message.args, **message.kwargs)  # middleware may change the arguments
    if name not in broker.actors:  # it has been removed for a job, and the middleware looks its options up
        dramatiq.Actor(
            lambda: None, broker=broker, actor_name=name, queue_name=message.queue_name, priority=0, options={}
        )
    return partial(task_run.run_as_job, native.call_in(message), native.as_content(message))


def _process(broker: Broker, message: Any, body: Callable[[], object], task_run: TaskRun) -> TaskResult:
    try:
        broker.emit_before("process_message", message)
        value = None
        if not message.failed:
            value = task_run.call_own_code(body)
        broker.emit_after("process_message", message, result=value)
    except SkipMessage as skip:
        if message.failed:  # such as by its max_age
            message.stuff_exception(skip)
        broker.emit_after("skip_message", message)
        return TaskResult(Ending.FAILED, error=skip) if message.failed else TaskResult(Ending.EXPECTED)
    except BaseException as error:
        message.stuff_exception(error)
        if task_run.taken_over or isinstance(error, JobCancelled):  # a job has rules of its own
            message.fail()
            _emit_after(broker, "process_message", message, exception=error, without=_is_retries)
        else:
            broker.emit_after("process_message", message, exception=error)
        return TaskResult(Ending.EXPECTED if _is_expected(broker, message, error) else Ending.FAILED, error=error)
    if message.failed:
        return TaskResult(Ending.FAILED, error=DramatiqError("a middleware has failed the message"))
    return TaskResult(Ending.SUCCEEDED, value)


def _is_expected(broker: Broker, message: Any, error: BaseException) -> bool:
    throws = message.options.get("throws") or broker.get_actor(message.actor_name).options.get("throws")
    return isinstance(error, throws or ())


def tell(broker: Broker, message: Any, stop: Stop, failure: Failure | None) -> None:
    """The message ends as one does that is too old, or else as one that has failed with no retry left."""
    emit = partial(_emit_after, broker, without=_has_no_say)
    message.fail()
    if stop is Stop.UNKNOWN:
        message.stuff_exception(ActorNotFound(message.actor_name))
    elif stop in (Stop.EXPIRED, Stop.REVOKED):
        message.stuff_exception(SkipMessage(f"The message has been {stop.name.lower()}."))
        emit("skip_message", message)
    else:
        kind = TimeLimitExceeded if stop is Stop.TIMED_OUT else DramatiqError
        try:
            raise kind(str(failure or "The message has been cancelled."))
        except kind as error:  # middleware reads the error that is being handled
            message.stuff_exception(error)
            emit("process_message", message, exception=error)
    emit("nack", message)


def _is_retries(middleware: object) -> bool:
    return isinstance(middleware, Retries)


def _has_no_say(middleware: object) -> bool:
    """Prometheus has its counters only in the processes that run messages. Importing it needs a package."""
    return _is_retries(middleware) or type(middleware).__name__ == "Prometheus"


def _emit_after(
    broker: Broker, signal: str, message: Any, *, without: Callable[[object], bool], **details: Any
) -> None:
    """Do what `Broker.emit_after` does, but for some of the middleware."""
    for middleware in reversed(broker.middleware):
        if without(middleware):
            continue
        try:
            getattr(middleware, f"after_{signal}")(broker, message, **details)
        except Exception:
            log.exception("Dramatiq's %s failed in after_%s.", type(middleware).__name__, signal)
