"""`unijob failed`: the parked jobs."""

from collections.abc import Callable, Collection, Sequence

import click

from unijob._admin import failed as admin
from unijob._admin.status import under_prefixes
from unijob._cli.common import json_option, print_json, print_table, with_app
from unijob._hooks.events import printable
from unijob._worker.app import App

_job_option = click.option("--job", "pattern", metavar="GLOB", help="Select the jobs whose name matches.")
_all_option = click.option("--all", "everything", is_flag=True, help="Select every parked job.")
_ids_argument = click.argument("ids", nargs=-1, metavar="[ID]...")


@click.group()
def failed() -> None:
    """Inspect, retry or discard parked jobs."""


@failed.command("list")
@_job_option
@_all_option
@json_option
@with_app
def list_(app: App, pattern: str | None, everything: bool, as_json: bool) -> None:
    """List parked jobs, oldest first."""
    found = admin.page(app.adapter, pattern)
    if as_json:
        print_json([each._asdict() for each in found])
    elif found:
        rows = ([id, job or "?", queue, at[:19].replace("T", " "), error] for id, job, queue, at, error in found)
        print_table(["ID", "Job", "Queue", "Failed at (UTC)", "Error"], rows)
    else:
        click.echo("No parked jobs.")
    if not (found or app.modules) and (note := under_prefixes(app.adapter)):
        click.echo(note, err=True)


@failed.command()
@click.argument("id")
@json_option
@with_app
def show(app: App, id: str, as_json: bool) -> None:
    """Show one parked job, with its arguments and traceback."""
    if not (found := admin.get(app.adapter, id)):
        raise _not_found([id])
    parked, envelope = found
    details: dict[str, object] = admin.Summary.of(parked)._asdict()
    if envelope is None:
        details["message"] = parked.payload.decode(errors="backslashreplace")
    else:
        details |= {
            "priority": envelope.priority,
            "attempt": envelope.attempt,
            "enqueued_at": envelope.enqueued_at.isoformat(),
            "arguments": "(encrypted)" if envelope.sealed else bytes(envelope.arguments).decode(),
        }
    if as_json:
        print_json(details | {"traceback": parked.error.traceback})
        return
    for name, value in details.items():
        click.echo(f"{name + ':':13}{printable(str(value))}")
    for line in ["", *parked.error.traceback.splitlines()]:
        click.echo(printable(line))


@failed.command()
@_ids_argument
@_job_option
@_all_option
@json_option
@with_app
def retry(app: App, ids: Sequence[str], pattern: str | None, everything: bool, as_json: bool) -> None:
    """Send parked jobs again, with their counts reset."""
    _remove(admin.retry, "retried", app, ids, pattern, everything, as_json)


@failed.command()
@_ids_argument
@_job_option
@_all_option
@json_option
@with_app
def discard(app: App, ids: Sequence[str], pattern: str | None, everything: bool, as_json: bool) -> None:
    """Delete parked jobs for good."""
    _remove(admin.discard, "discarded", app, ids, pattern, everything, as_json)


def _remove(
    act: Callable[..., None], verb: str, app: App, ids: Sequence[str], pattern: str | None, all: bool, as_json: bool
) -> None:
    if not (ids or pattern or all) or (ids and all):
        raise click.UsageError("Say which jobs: give their IDs, --job GLOB or --all.")
    removal = admin.Removal()
    try:
        act(app.adapter, ids, pattern, removal)
    finally:
        if as_json:
            print_json({verb: removal.done})
        else:
            click.echo(f"{verb.capitalize()} {len(removal.done)} {'job' if len(removal.done) == 1 else 'jobs'}.")
    if not (removal.done or app.modules) and (note := under_prefixes(app.adapter)):
        click.echo(note, err=True)
    if removal.missing:
        raise _not_found(removal.missing)
    if removal.unreadable:
        raise click.ClickException(
            f"These messages cannot be read, and stay parked: {', '.join(removal.unreadable)}. "
            "See `unijob failed show`, then discard them or retry them with a newer unijob."
        )


def _not_found(ids: Collection[str]) -> click.ClickException:
    listed = ", ".join(map(printable, sorted(ids)))
    return click.ClickException(f"No parked job has the ID {listed}. See `unijob failed list`.")
