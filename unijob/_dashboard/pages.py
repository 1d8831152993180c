"""The pages. Each shows what it can, and says what it could not read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flask import Blueprint, abort, g, render_template, request
from werkzeug.datastructures import MultiDict

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import FailedSet, implements, offset
from unijob._admin import failed, jobs, schedules, status, workers
from unijob._admin.detail import detail
from unijob._config.settings import is_glob, settings
from unijob._serialization.envelope import JOB_ID
from unijob._serialization.parked import Parked
from unijob.errors import UnijobError

routes = Blueprint("pages", __name__)

_ROWS = 50
_SEARCHED = 5000


def adapters() -> Mapping[str, Adapter]:
    found: Mapping[str, Adapter] = g.policy.adapters()
    return found


def chosen_adapters(values: "MultiDict[str, str]") -> Mapping[str, Adapter]:
    """Those that have a failed set, or the one that is named."""
    if not (name := values.get("backend")):
        return {name: each for name, each in adapters().items() if implements(each, FailedSet)}
    return {name: adapters()[name]} if name in adapters() else abort(404, "No backend has that name.")


def pattern_in(values: "MultiDict[str, str]") -> str | None:
    """`job` is a whole name, and `name` is what somebody has typed: a part of a name, or a glob."""
    if job := values.get("job"):
        return "[?]" if job == failed.UNREADABLE else job
    name = values.get("name", "").strip()[:200]
    return (name if is_glob(name) else f"*{name}*") if name else None


def selection_in(values: "MultiDict[str, str]") -> failed.Selection:
    queue, error = (values.get(key, "").strip() or None for key in ("queue", "error"))
    return failed.Selection(values.getlist("id"), pattern_in(values), queue, error)


@routes.get("/")
def overview() -> str:
    trouble, standings, alive, minutes = list[str](), {}, None, None
    with _noting(trouble):
        standings = status.status(adapters(), raising=False)
    with _noting(trouble):
        alive, minutes = workers.workers(), workers.throughput()
    facts = {"standings": standings, "adapters": adapters(), "blocked": status.blocked()}
    return render_template("overview.html", trouble=trouble, workers=alive, minutes=minutes, **facts)


@routes.get("/jobs/<any(ready, delayed, running, blocked):state>")
def waiting(state: jobs.State) -> str:
    skip, queue = offset(request.args.get("skip", "")), request.args.get("queue", "").strip() or None
    found = jobs.page(
        adapters(), state, pattern=pattern_in(request.args), queue=queue, skip=skip, most=_ROWS, searched=_SEARCHED
    )
    filters = {key: request.args[key] for key in ("name", "queue") if request.args.get(key)}
    return render_template(
        "jobs.html",
        state=state,
        page=found,
        trouble=found.unknown,
        skip=skip,
        rows=_ROWS,
        filters=filters,
        several=len(adapters()) > 1,
    )


@routes.get("/jobs/failed")
def parked() -> str:
    trouble, sections, selection = list[str](), list[dict[str, Any]](), selection_in(request.args)
    after = request.args.get("after", "") if request.args.get("backend") else ""
    for name, adapter in chosen_adapters(request.args).items():
        with _noting(trouble):
            found, following = failed.page(adapter, selection, after)
            groups: dict[tuple[str, str], list[Parked]] = {}
            for each in found:
                groups.setdefault((each.job or failed.UNREADABLE, each.error.type), []).append(each)
            total = sum(each.failed or 0 for each in status.counts_of(adapter).values()) if after or following else None
            sections.append({"backend": name, "jobs": found, "groups": groups, "next": following, "total": total})
    filters = {key: request.args[key] for key in ("name", "job", "queue", "error") if request.args.get(key)}
    facts = {"filters": filters, "after": after, "error_of": settings().keys.error_of, "size": failed.PAGE}
    return render_template(
        "failed.html", state="failed", sections=sections, trouble=trouble, several=len(adapters()) > 1, **facts
    )


@routes.get("/job")
def job() -> str:
    if not JOB_ID.match(id := request.args.get("id", "").strip()):
        abort(404, "A job's id has up to 64 letters, digits, _ and -.")
    found = detail(adapters(), id, request.args.get("after", ""))
    return render_template("job.html", it=found, trouble=found.trouble)


@routes.get("/workers", endpoint="workers")
def list_workers() -> str:
    trouble, alive = list[str](), None
    with _noting(trouble):
        alive = workers.workers()
    return render_template("workers.html", workers=alive, trouble=trouble)


@routes.get("/schedules", endpoint="schedules")
def list_schedules() -> str:
    trouble, declared = list[str](), None
    with _noting(trouble):
        declared = schedules.schedules()
    return render_template("schedules.html", schedules=declared, trouble=trouble)


@contextmanager
def _noting(trouble: list[str]) -> Iterator[None]:
    try:
        yield
    except UnijobError as error:
        trouble.append(str(error))
