"""A host's Dramatiq actors, in unijob's terms."""

import inspect
from typing import Any

from dramatiq import Actor, Broker
from dramatiq.middleware import AgeLimit, Middleware, Retries, TimeLimit

from unijob import Retry
from unijob.adapter import DEFAULT_QUEUE, Backoff, NativeTask
from unijob_dramatiq.native import ACTOR

# Each option of an actor, and each method of a middleware, with what takes its place in a job.
_OPTIONS = {
    "retry_when": "retry",
    "on_success": "around_perform",
    "on_failure": "on_failure",
    "on_retry_exhausted": "on_failure",
}
_MIDDLEWARE_METHODS = {"before_process_message": "around_perform", "after_process_message": "around_perform"}
_ACTOR_METHODS = {"__call__": "around_perform", "send": "before_enqueue", "send_with_options": "before_enqueue"}
_ADVICE = {
    "notify_shutdown": "For its notify_shutdown, look at unijob.current().stopping.",
    "periodic": "It is periodic; declare that with unijob.schedule(cron=, timezone=).",
}


def tasks(broker: Broker) -> list[NativeTask]:
    return [_task(broker, actor) for name, actor in sorted(broker.actors.items()) if name != ACTOR]


def _task(broker: Broker, actor: Any) -> NativeTask:
    is_async = inspect.iscoroutinefunction(inspect.unwrap(actor.fn))
    attribute = "fn.__wrapped__" if is_async else "fn"  # Dramatiq wraps a coroutine function in a plain one
    found = NativeTask(name=actor.actor_name, function=actor.fn, attribute=attribute)
    _add_options(broker, actor, found)
    _add_behaviours(broker, actor, found)
    return found


def _add_options(broker: Broker, actor: Any, found: NativeTask) -> None:
    options = actor.options

    def setting(middleware: type, name: str) -> Any:
        installed = next((each for each in broker.middleware if isinstance(each, middleware)), None)
        return options.get(name, getattr(installed, name, None)) if installed else None

    if actor.queue_name != DEFAULT_QUEUE:
        found.set("queue", actor.queue_name, None)
    limit = setting(TimeLimit, "time_limit")
    if limit and limit != float("inf"):
        found.set("timeout", limit / 1000, "time_limit" if "time_limit" in options else None)
    first = setting(Retries, "min_backoff")
    retries = setting(Retries, "max_retries")
    if first is not None and retries != 0:
        wait = Backoff(first / 1000, setting(Retries, "max_backoff") / 1000)
        rules = [Retry(options["throws"], attempts=1)] if options.get("throws") else []
        rules.append(Retry(attempts=None if retries is None else retries + 1, wait=wait))
        found.set("retry", rules, "max_retries" if "max_retries" in options else None)
    age = setting(AgeLimit, "max_age")
    if age:
        found.set("expires", age / 1000, "max_age")
        found.notes.append("Its expires now counts from when it is due, and no longer covers retries.")
    if options.get("store_results"):
        found.set("keep_result", options.get("result_ttl", 600_000) / 1000, None)
    if actor.priority:
        found.notes.append("Its priority orders only what a worker holds. A job's, from 0 to 9, orders its queue.")
    found.notes += [advice for name, advice in _ADVICE.items() if options.get(name)]


def _add_behaviours(broker: Broker, actor: Any, found: NativeTask) -> None:
    for option, instead in _OPTIONS.items():
        if actor.options.get(option):
            found.relies_on(f"it has {option}", instead)
    if found.uses("get_current_message"):
        found.relies_on("it uses CurrentMessage", "function")
    if found.uses("Retry"):
        found.relies_on("it raises Retry", "function")
    for method, instead in _ACTOR_METHODS.items():
        if getattr(type(actor), method) is not getattr(Actor, method):
            found.relies_on(f"it has {method} from {type(actor).__module__}.{type(actor).__qualname__}", instead)
    for middleware in broker.middleware:
        for method, instead in _MIDDLEWARE_METHODS.items():
            if getattr(type(middleware), method) is not getattr(Middleware, method):
                found.relies_on_handler(type(middleware), method, instead, shared=True)
