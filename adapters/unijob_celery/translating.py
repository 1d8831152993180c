"""A host's Celery tasks and beat schedule, in unijob's terms."""

import inspect
import weakref
from datetime import timedelta
from fractions import Fraction
from typing import Any

from celery import Celery, signals
from celery.schedules import crontab, maybe_schedule

from unijob import Rate, Retry
from unijob.adapter import DEFAULT_QUEUE, Backoff, NativeSchedule, NativeTask
from unijob_celery.host import our_name

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}

# Each method that a Task class may override, and each signal, with what takes its place in a job.
_METHODS = {
    "__call__": "around_perform",
    "before_start": "around_perform",
    "on_success": "around_perform",
    "on_retry": "around_perform",
    "after_return": "around_perform",
    "on_failure": "on_failure",
    "apply_async": "before_enqueue",
    "delay": "before_enqueue",
}
_SIGNALS = {
    "task_prerun": "around_perform",
    "task_success": "around_perform",
    "task_retry": "around_perform",
    "task_postrun": "around_perform",
    "task_failure": "on_failure",
}
# A handler of these that is for all tasks hears of jobs too.
_SIGNALS_AT_SENDING = {"before_task_publish": "before_enqueue", "after_task_publish": "after_enqueue"}


def tasks(app: Celery) -> list[NativeTask]:
    app.loader.import_default_modules()
    theirs = [task for name, task in sorted(app.tasks.items()) if not name.startswith("celery.")]
    return [_task(app, task) for task in theirs if not hasattr(task, "unijob_tasks")]


def _task(app: Celery, task: Any) -> NativeTask:
    # For autoretry_for, Celery puts a wrapper on the instance. The class has the function as it was declared.
    declared = inspect.getattr_static(type(task), "run").__get__(task)
    found = NativeTask(name=task.name, function=declared, attribute="run")
    _add_options(app, task, found)
    _add_what_its_code_asks_for(found)
    _add_overridden_methods(app, task, found)
    _add_signal_handlers(task, found)
    return found


def _add_options(app: Celery, task: Any, found: NativeTask) -> None:
    given = {"queue": task.queue} if getattr(task, "queue", None) else {}
    route = app.amqp.Router(app.amqp.Queues(app.amqp.queues.values())).route(given, task.name)
    queue = our_name(app, route["queue"].name)
    if queue != DEFAULT_QUEUE:
        found.set("queue", queue, None)
    priority = route.get("priority") if task.priority is None else task.priority
    if priority is not None:
        found.set("priority", _our_priority(app, priority), None)
    soft = task.soft_time_limit or app.conf.task_soft_time_limit
    hard = task.time_limit or app.conf.task_time_limit
    if soft:
        found.set("timeout", soft, "soft_time_limit")
        found.notes.append("At its timeout it gets unijob.JobTimeout, and not SoftTimeLimitExceeded.")
    elif hard:
        found.set("timeout", hard, "time_limit")
    rate = _rate(task.rate_limit)
    if rate:
        found.set("rate", rate, "rate_limit")
        found.notes.append("Celery's rate_limit is for each worker, and this rate is for all together: multiply it.")
    if getattr(task, "autoretry_for", None):
        found.set("retry", _rules(task), "autoretry_for")
    if isinstance(task.expires, int | float | timedelta) and task.expires:
        found.set("expires", task.expires, "expires")
        found.notes.append("Its expires now counts from when it is due, and no longer covers retries.")
    if app.conf.result_backend and not task.ignore_result:
        found.set("keep_result", app.conf.result_expires or 86_400, None)
    if not task.acks_late:
        found.notes.append("It now runs again if its worker is killed.")


def _add_what_its_code_asks_for(found: NativeTask) -> None:
    if inspect.ismethod(found.function) and found.uses_its_binding():
        found.relies_on("it is bound to its Task", "function")
    if found.uses(".retry("):
        found.relies_on("it calls .retry()", "function", "retry")
    for name in ("current_task", "update_state"):
        if found.uses(name):
            found.relies_on(f"it uses {name}", "function")


def _add_overridden_methods(app: Celery, task: Any, found: NativeTask) -> None:
    """A method may come from a base class or `task_cls`, or from the decorator's options or `task_annotations`."""
    for owner in (task, *type(task).__mro__):
        if owner is object or (isinstance(owner, type) and owner.__module__.startswith("celery.")):
            continue
        is_its_own = owner is task or owner is type(task)
        origin = "of its own" if is_its_own else f"from {owner.__module__}.{owner.__qualname__}"
        for method, instead in _METHODS.items():
            if method in vars(owner):
                found.relies_on(f"it has {method} {origin}", instead, shared=owner in app.Task.__mro__)


def _add_signal_handlers(task: Any, found: NativeTask) -> None:
    for name, instead in (_SIGNALS | _SIGNALS_AT_SENDING).items():
        # Celery keeps a sender as its id, or as it is if that is a name.
        for (_, sender), receiver in getattr(signals, name).receivers:
            handler = receiver() if isinstance(receiver, weakref.ReferenceType) else receiver
            is_for_all = sender == id(None) and name in _SIGNALS
            if handler and (is_for_all or sender in (id(task), task.name)):
                found.relies_on_handler(handler, name, instead, shared=is_for_all)


def _our_priority(app: Celery, priority: int) -> int:
    """On RabbitMQ the largest runs first, and on Redis the smallest."""
    if app.connection_for_write().transport.driver_type == "amqp":
        return max(9 - priority, 0)
    return min(priority, 9)


def _rate(limit: str | float | None) -> Rate | None:
    count, _, unit = str(limit or 0).partition("/")
    ratio = Fraction(count).limit_denominator(1000)
    return Rate(ratio.numerator, per=ratio.denominator * _UNITS[unit]) if ratio else None


def _rules(task: Any) -> list[Retry]:
    given = getattr(task, "retry_kwargs", {})
    retries = given.get("max_retries", task.max_retries)
    wait = given.get("countdown", task.default_retry_delay)
    backoff = float(getattr(task, "retry_backoff", 0))
    if backoff:
        wait = Backoff(backoff, getattr(task, "retry_backoff_max", 600))
    rule = Retry(tuple(task.autoretry_for), attempts=None if retries is None else retries + 1, wait=wait)
    never = tuple(getattr(task, "dont_autoretry_for", ()))
    return [Retry(never, attempts=1), rule] if never else [rule]


def schedules(app: Celery) -> list[NativeSchedule]:
    found = []
    for name, entry in app.conf.beat_schedule.items():
        when = maybe_schedule(entry["schedule"], app=app)
        options = dict(entry.get("options") or {})
        each = NativeSchedule(name=name, task=entry["task"], args=entry.get("args", ()), kwargs=entry.get("kwargs", {}))
        if isinstance(when, crontab):
            each.times = when.minute, when.hour, when.day_of_month, when.month_of_year, when.day_of_week
            each.timezone = getattr(app.timezone, "key", "UTC" if str(app.timezone) == "UTC" else None)
        elif hasattr(when, "run_every"):
            each.every = when.run_every.total_seconds()
        if isinstance(options.get("expires"), int | float):
            each.using["expires"] = options.pop("expires")
        if isinstance(options.get("queue"), str):
            each.using["queue"] = our_name(app, options.pop("queue"))
        if isinstance(options.get("priority"), int):
            each.using["priority"] = _our_priority(app, options.pop("priority"))
        if options:
            each.notes.append(f"These options of its entry are left out: {', '.join(options)}.")
        found.append(each)
    if "DatabaseScheduler" in str(app.conf.beat_scheduler):
        found.append(NativeSchedule(name="that beat reads from the database", task="for those"))
    return found
