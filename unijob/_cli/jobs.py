"""`unijob jobs` and `unijob workers`."""

from datetime import UTC, datetime
from typing import Any

import click
import msgspec

from unijob import _clock
from unijob._admin import jobs as admin
from unijob._admin.showing import UNKNOWN, span
from unijob._admin.workers import workers as alive
from unijob._cli.common import json_option, print_json, print_table, with_app
from unijob._features.heartbeats.records import Beat, Running
from unijob._worker.app import App


@click.command()
@click.option("--state", type=click.Choice(admin.STATES), default="ready", help="Which jobs to list (ready).")
@click.option("--job", "pattern", metavar="GLOB", help="List only the jobs whose name matches.")
@click.option("-q", "--queue", metavar="QUEUE", help="List only this queue's.")
@click.option("--limit", type=click.IntRange(min=1), default=100, metavar="N", help="List N jobs a page (100).")
@click.option("--page", type=click.IntRange(min=1), default=1, metavar="N", help="List page N.")
@json_option
@with_app
def jobs(
    app: App, state: admin.State, pattern: str | None, queue: str | None, limit: int, page: int, as_json: bool
) -> None:
    """List the jobs that wait or run. A run shows once it is 3 s old."""
    found = admin.page(app.adapters, state, pattern=pattern, queue=queue, skip=(page - 1) * limit, most=limit)
    if found.unknown and not found.jobs:
        raise click.ClickException(" ".join(found.unknown))
    if as_json:
        print_json([{key: value for key, value in vars(each).items() if key != "envelope"} for each in found.jobs])
    elif found.jobs:
        heading = "Started at (UTC)" if state == "running" else "Due at (UTC)"
        print_table(["ID", "Job", "Queue", "Attempt", heading], map(_row_of, found.jobs))
    else:
        click.echo(f"No {state} jobs.")
    for note in found.unknown:
        click.echo(note, err=True)
    if found.next:
        click.echo(f"There are more; see --page {page + 1}.", err=True)


def _row_of(job: admin.ListedJob) -> list[str]:
    when = f"{job.started_at or job.due_at:%Y-%m-%d %H:%M:%S}"
    if job.cancelled:
        when += " (cancelled)"
    return [job.id, job.job, job.queue, str(job.attempt), when]


@click.command()
@json_option
@with_app
def workers(app: App, as_json: bool) -> None:
    """List the workers that are alive, a host's stock ones too."""
    names, now = app.adapters, _clock.now().timestamp()
    found = [each for each in alive() if each.backend in names or not app.backend]
    if as_json:
        print_json([_worker_as_json(each) for each in found])
    elif found:
        rows = (
            [
                each.host,
                str(each.pid),
                each.backend,
                UNKNOWN if each.queues is None else ", ".join(each.queues),
                str(each.slots or UNKNOWN),
                str(len(each.runs)),
                f"{span(now - each.heard)} ago",
            ]
            for each in found
        )
        print_table(["Host", "PID", "Backend", "Queues", "Slots", "Long runs", "Last heard"], rows)
    else:
        click.echo("No worker is running.")


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _worker_as_json(worker: Beat) -> dict[str, Any]:
    item = {name: getattr(worker, name) for name in ("host", "pid", "backend", "stock", "queues", "slots")}
    item["started_at"] = _moment(worker.started)
    item["last_heard"] = _moment(worker.heard)
    item["runs"] = [_run_as_json(run) for run in worker.runs]
    return item


def _run_as_json(run: Running) -> dict[str, Any]:
    item = msgspec.structs.asdict(run)
    item["started_at"] = _moment(item.pop("began"))
    return item
