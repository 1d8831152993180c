"""The pages. Each shows what it can, and says what it could not read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from flask import Blueprint, g, render_template, request

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import offset
from unijob._admin import detail, jobs, schedules, status, workers
from unijob._admin.problems import problems
from unijob._config.settings import settings
from unijob._dashboard.choices import adapters, filters_in, id_in, selection_in, tallies_in, time_in
from unijob._dashboard.readings import readings, wait_for
from unijob.errors import UnijobError

routes = Blueprint("pages", __name__)

_ROWS = 50
_SEARCHED = 5000


@routes.get("/")
def overview() -> str:
    trouble: list[str] = []
    standings: dict[str, status.Standing] = {}
    alive = minutes = None
    with _noting(trouble):
        standings = status.status(adapters(), prefix_known=g.policy.has_application, raising=False)
    with _noting(trouble):
        alive, minutes = workers.workers(), workers.throughput()
    return render_template(
        "overview.html",
        trouble=trouble,
        problems=problems(adapters(), standings, alive),
        standings=standings,
        adapters=adapters(),
        workers=alive,
        minutes=minutes,
        blocked=status.blocked(),
        is_attached=status.is_attached,
        is_only_the_hosts=status.is_only_the_hosts,
    )


@routes.get("/jobs/<any(ready, delayed, running, blocked):state>")
def waiting(state: jobs.State) -> str:
    skip, selection = offset(request.args.get("skip", "")), selection_in(request.args)
    found = jobs.page(
        adapters(),
        state,
        pattern=selection.pattern,
        queue=selection.queue,
        search=selection.search,
        skip=skip,
        most=_ROWS,
        searched=_SEARCHED,
    )
    return render_template(
        "jobs.html",
        state=state,
        page=found,
        trouble=found.unknown,
        skip=skip,
        rows=_ROWS,
        filters=filters_in(request.args),
        several=len(adapters()) > 1,
    )


@routes.get("/jobs/failed")
def parked() -> str:
    """Show the groups, or the jobs of one group. A later page of those takes a reading of its own."""
    before_time = time_in(request.args, "before")
    before = (before_time, request.args.get("before_id", "")) if before_time else None
    return render_template(
        "failed.html",
        state="failed",
        trouble=[],
        tallies=tallies_in(request.args, before),
        selection=selection_in(request.args),
        filters=filters_in(request.args),
        is_later_page=before is not None,
        several=len(adapters()) > 1,
        error_of=settings().keys.error_of,
    )


class _Lookup:
    """The search for one job, as a survey."""

    def __init__(self, adapters: Mapping[str, Adapter], id: str) -> None:
        self._adapters = adapters
        self.found = detail.Detail(id)

    def read(self) -> None:
        detail.look_up(self.found, self._adapters)

    def has_changed(self) -> bool:
        return True  # only another search can tell


@routes.get("/job")
def job() -> str:
    id = id_in(request.args)
    reading = readings().refresh(("job", id), partial(_Lookup, adapters(), id))
    wait_for([reading])
    complete = reading.complete
    lookup = complete or reading.under_way
    return render_template(
        "job.html",
        it=lookup.found if lookup else detail.Detail(id),
        reading=reading,
        searching=not complete and not reading.error,
        trouble=[reading.error] if reading.error else [],
    )


@routes.get("/workers", endpoint="workers")
def list_workers() -> str:
    trouble: list[str] = []
    alive = None
    with _noting(trouble):
        alive = workers.workers()
    return render_template("workers.html", workers=alive, trouble=trouble)


@routes.get("/schedules", endpoint="schedules")
def list_schedules() -> str:
    trouble: list[str] = []
    declared = None
    with _noting(trouble):
        declared = schedules.schedules()
    return render_template("schedules.html", schedules=declared, trouble=trouble)


@contextmanager
def _noting(trouble: list[str]) -> Iterator[None]:
    """Keep the text of an error, and go on with the page."""
    try:
        yield
    except UnijobError as error:
        trouble.append(str(error))
