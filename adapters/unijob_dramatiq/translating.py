"""A host's Dramatiq actors, in unijob's terms."""

import inspect
from typing import Any

from dramatiq import Broker
from dramatiq.middleware import AgeLimit, Retries, TimeLimit

from unijob import Retry
from unijob.adapter import DEFAULT_QUEUE, Backoff, NativeTask
from unijob_dramatiq.native import ACTOR

_ADVICE = {
    "retry_when": "Its retry_when has no equivalent; choose by class with Retry(on=).",
    "on_failure": "For its on_failure, use the job's on_failure hook.",
    "on_success": "For its on_success, use unijob.chain.",
    "on_retry_exhausted": "For its on_retry_exhausted, use the job's on_failure hook.",
    "notify_shutdown": "For its notify_shutdown, look at unijob.current().stopping.",
    "periodic": "It is periodic; declare that with unijob.schedule(cron=, timezone=).",
}


def tasks(broker: Broker) -> list[NativeTask]:
    return [_task(broker, actor) for name, actor in sorted(broker.actors.items()) if name != ACTOR]


def _task(broker: Broker, actor: Any) -> NativeTask:
    function, options = inspect.unwrap(actor.fn), actor.options
    attribute = "fn.__wrapped__" if inspect.iscoroutinefunction(function) else "fn"  # Dramatiq makes it a plain one
    found = NativeTask(name=actor.actor_name, function=function, attribute=attribute)

    def setting(middleware: type, name: str) -> Any:
        installed = next((each for each in broker.middleware if isinstance(each, middleware)), None)
        return options.get(name, getattr(installed, name, None)) if installed else None

    if actor.queue_name != DEFAULT_QUEUE:
        found.set("queue", actor.queue_name, None)
    if (limit := setting(TimeLimit, "time_limit")) and limit != float("inf"):
        found.set("timeout", limit / 1000, "time_limit" if "time_limit" in options else None)
    if (first := setting(Retries, "min_backoff")) is not None and (retries := setting(Retries, "max_retries")) != 0:
        wait = Backoff(first / 1000, setting(Retries, "max_backoff") / 1000)
        rules = [Retry(options["throws"], attempts=1)] if options.get("throws") else []
        rules.append(Retry(attempts=None if retries is None else retries + 1, wait=wait))
        found.set("retry", rules, "max_retries" if "max_retries" in options else None)
    if age := setting(AgeLimit, "max_age"):
        found.set("expires", age / 1000, "max_age")
        found.notes.append("It now expires only before its first run, and counts from when it is due.")
    if options.get("store_results"):
        found.set("keep_result", options.get("result_ttl", 600_000) / 1000, None)
    if actor.priority:
        found.notes.append("Its priority orders only what a worker holds. A job's, from 0 to 9, orders its queue.")
    found.notes += [advice for name, advice in _ADVICE.items() if options.get(name)]
    return found
