"""A host's Celery tasks and beat schedule, in unijob's terms."""

import inspect
from datetime import timedelta
from fractions import Fraction
from typing import Any

from celery import Celery
from celery.schedules import crontab, maybe_schedule

from unijob import Rate, Retry
from unijob.adapter import DEFAULT_QUEUE, Backoff, NativeSchedule, NativeTask
from unijob_celery.host import our_name

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}


def tasks(app: Celery) -> list[NativeTask]:
    app.loader.import_default_modules()
    theirs = [task for name, task in sorted(app.tasks.items()) if not name.startswith("celery.")]
    return [_task(app, task) for task in theirs if not hasattr(task, "unijob_tasks")]


def _task(app: Celery, task: Any) -> NativeTask:
    found = NativeTask(name=task.name, function=inspect.unwrap(task.run), attribute="run")
    given = {"queue": task.queue} if getattr(task, "queue", None) else {}
    route = app.amqp.Router(app.amqp.Queues(app.amqp.queues.values())).route(given, task.name)
    if (queue := our_name(app, route["queue"].name)) != DEFAULT_QUEUE:
        found.set("queue", queue, None)
    if (priority := task.priority if task.priority is not None else route.get("priority")) is not None:
        on_rabbitmq = app.connection_for_write().transport.driver_type == "amqp"
        found.set("priority", max(9 - priority, 0) if on_rabbitmq else min(priority, 9), None)
    soft, hard = task.soft_time_limit or app.conf.task_soft_time_limit, task.time_limit or app.conf.task_time_limit
    if soft or hard:
        found.set("timeout", soft or hard, "soft_time_limit" if soft else "time_limit")
    if soft:
        found.notes.append("At its timeout it gets unijob.JobTimeout, and not SoftTimeLimitExceeded.")
    if rate := _rate(task.rate_limit):
        found.set("rate", rate, "rate_limit")
        found.notes.append("Celery's rate_limit is for each worker, and this rate is for all together: multiply it.")
    if getattr(task, "autoretry_for", None):
        found.set("retry", _rules(task), "autoretry_for")
    if isinstance(task.expires, int | float | timedelta) and task.expires:
        found.set("expires", task.expires, "expires")
        found.notes.append("It now expires that long after it is due, and not after it was sent.")
    if app.conf.result_backend and not task.ignore_result:
        found.set("keep_result", app.conf.result_expires or 86_400, None)
    if inspect.ismethod(found.function):
        found.notes.append("It is bound. In a job, self.retry() only raises, so give retry= or raise unijob.Later.")
        found.notes.append("self.request is empty and self.update_state() fails; use unijob.current() and report().")
    if not task.acks_late:
        found.notes.append("It now runs again if its worker is killed.")
    return found


def _rate(limit: str | float | None) -> Rate | None:
    count, _, unit = str(limit or 0).partition("/")
    ratio = Fraction(count).limit_denominator(1000)
    return Rate(ratio.numerator, per=ratio.denominator * _UNITS[unit]) if ratio else None


def _rules(task: Any) -> list[Retry]:
    given = getattr(task, "retry_kwargs", {})
    retries, wait = given.get("max_retries", task.max_retries), given.get("countdown", task.default_retry_delay)
    if backoff := float(getattr(task, "retry_backoff", 0)):
        wait = Backoff(backoff, getattr(task, "retry_backoff_max", 600))
    rule = Retry(tuple(task.autoretry_for), attempts=None if retries is None else retries + 1, wait=wait)
    never = tuple(getattr(task, "dont_autoretry_for", ()))
    return [Retry(never, attempts=1), rule] if never else [rule]


def schedules(app: Celery) -> list[NativeSchedule]:
    found = []
    for name, entry in app.conf.beat_schedule.items():
        when, options = maybe_schedule(entry["schedule"], app=app), dict(entry.get("options") or {})
        each = NativeSchedule(name=name, task=entry["task"], args=entry.get("args", ()), kwargs=entry.get("kwargs", {}))
        if isinstance(when, crontab):
            each.times = when.minute, when.hour, when.day_of_month, when.month_of_year, when.day_of_week
            each.timezone = getattr(app.timezone, "key", "UTC" if str(app.timezone) == "UTC" else None)
        elif hasattr(when, "run_every"):
            each.every = when.run_every.total_seconds()
        if isinstance(options.get("expires"), int | float):
            each.using["expires"] = options.pop("expires")
        if options:
            each.notes.append(f"These options of its entry are left out: {', '.join(options)}. Give them in using().")
        found.append(each)
    if "DatabaseScheduler" in str(app.conf.beat_scheduler):
        found.append(NativeSchedule(name="that beat reads from the database", task="for those"))
    return found
