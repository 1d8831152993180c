"""A host's own RQ jobs."""

from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from rq import get_current_job
from rq.job import Job

from unijob.adapter import Adapter, Native, deliver_native, job_names
from unijob_rq.compat import look_up_functions_with
from unijob_rq.stock import in_a_stock_worker

_CALLBACKS = ("success_callback_name", "failure_callback_name", "stopped_callback_name", "webhooks", "repeats_left")


def call_in(job: Job, due: float | None = None) -> Native:
    fields = job.to_dict(include_meta=False, include_result=False)
    ties = None
    if job.instance:
        ties = "is a method of an object"
    elif job.dependency_ids or job.dependent_ids:
        ties = "is in a chain of dependencies"
    elif any(map(fields.get, _CALLBACKS)):
        ties = "has a callback, or repeats"
    seconds_left = job.connection.ttl(job.key) if job.ttl else 0
    return Native(
        name=str(job.func_name),
        id=job.id,
        args=job.args,
        kwargs=job.kwargs,
        due=datetime.fromtimestamp(due, UTC) if due else None,
        expires=datetime.now(UTC) + timedelta(seconds=seconds_left) if seconds_left > 0 else None,
        ties=ties,
    )


def adopt_functions(adapter: Adapter) -> None:
    def look_up(job: Job) -> Any:
        if get_current_job() is job and not job.instance and job.func_name in job_names():
            return partial(_run_adopted, adapter, job)
        return None

    look_up_functions_with(look_up)


def _run_adopted(adapter: Adapter, job: Job, /, *args: Any, **kwargs: Any) -> object:
    with in_a_stock_worker(job) as stopping:
        return deliver_native(adapter, call_in(job), lambda: job.data, hold=True, stopping=stopping)
