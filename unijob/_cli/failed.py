"""`unijob failed`: the parked jobs."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import click

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import FailedSet, implements
from unijob._admin import failed as admin
from unijob._admin.failed import FailedJob, Selection
from unijob._admin.search import Search
from unijob._admin.status import under_prefixes
from unijob._admin.tally import Group, Tally
from unijob._cli.common import json_option, print_json, print_table, with_app
from unijob._hooks.events import printable
from unijob._serialization.parked import Parked
from unijob._worker.app import App
from unijob.errors import BrokerError

_all_option = click.option("--all", "everything", is_flag=True, help="Select every parked job of one backend.")
_ids_argument = click.argument("ids", nargs=-1, metavar="[ID]...")


class _SummaryByDefault(click.Group):
    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        if not arguments or (arguments[0].startswith("-") and arguments[0] not in context.help_option_names):
            arguments = ["summary", *arguments]
        return super().parse_args(context, arguments)


def _with_selection(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that select jobs, and pass it their `selection`."""

    @click.option("--job", "pattern", metavar="GLOB", help="Select the jobs whose whole name matches.")
    @click.option("--name", default="", metavar="TEXT", help="Select those with this in their name, in any case.")
    @click.option("--error", default="", metavar="TEXT", help="Select those with this in their error's class.")
    @click.option("-q", "--queue", metavar="QUEUE", help="Select those of this queue.")
    @functools.wraps(command)
    def select(pattern: str | None, name: str, error: str, queue: str | None, **options: Any) -> None:
        search = Search(name=name.strip(), error=error.strip())
        command(selection=Selection(pattern=pattern or None, queue=queue or None, search=search), **options)

    return select


@click.group(cls=_SummaryByDefault)
def failed() -> None:
    """Inspect, retry or discard parked jobs. By itself, it gives their summary."""


@failed.command()
@_with_selection
@json_option
@with_app
def summary(app: App, selection: Selection, as_json: bool) -> None:
    """Count the parked jobs of every backend by job and error, the largest group first."""
    found: list[tuple[str, Group]] = []

    def count(backend: str, adapter: Adapter) -> None:
        tally = Tally(adapter)
        tally.read()
        found.extend((backend, group) for group in tally.groups(selection))

    failure = _on_each(app, count)
    found.sort(key=lambda each: each[1].size, reverse=True)
    items = []
    for backend, group in found:
        latest = FailedJob.of(group.latest)
        items.append({"count": group.size, **latest._asdict(), "job": group.job, "backend": backend})
    _print(app, items, {"count": "Jobs", "job": "Job", "failed_at": "Latest at (UTC)"}, as_json, failure)


@failed.command("list")
@_with_selection
@_all_option
@json_option
@with_app
def list_(app: App, selection: Selection, everything: bool, as_json: bool) -> None:
    """List the parked jobs of every backend, oldest first."""
    items: list[dict[str, Any]] = []

    def collect(backend: str, adapter: Adapter) -> None:
        items.extend({**each._asdict(), "backend": backend} for each in admin.every(adapter, selection))

    failure = _on_each(app, collect)
    items.sort(key=lambda each: each["failed_at"])
    _print(app, items, {"id": "ID", "job": "Job", "queue": "Queue", "failed_at": "Failed at (UTC)"}, as_json, failure)


def _print(
    app: App, items: list[dict[str, Any]], headings: dict[str, str], as_json: bool, failure: BrokerError | None
) -> None:
    """Print what was found, and then raise the error of a backend that did not answer."""
    columns = [*headings.items(), ("error", "Error")]
    if len(app.adapters) > 1:
        columns.insert(1, ("backend", "Backend"))
    if as_json:
        print_json(items)
    elif items:
        print_table([heading for _, heading in columns], ([_cell(item[key]) for key, _ in columns] for item in items))
    elif not failure:
        click.echo("No parked jobs.")
    if failure:
        raise failure
    if not items:
        _point_to_other_prefixes(app)


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
    return admin.UNREADABLE if value is None else str(value)


def _point_to_other_prefixes(app: App) -> None:
    note = None if app.modules else under_prefixes(app.adapter)
    if note:
        click.echo(note, err=True)


@failed.command()
@click.argument("id")
@json_option
@with_app
def show(app: App, id: str, as_json: bool) -> None:
    """Show one parked job, with its arguments and traceback."""
    found: list[Parked] = []

    def look(backend: str, adapter: Adapter) -> None:
        if record := admin.get(adapter, id):
            found.append(record)

    failure = _on_each(app, look)
    if not found:
        raise failure or _not_found([id])
    parked, envelope = admin.opened(max(found, key=lambda each: each.failed_at))
    details: dict[str, object] = {**FailedJob.of(parked)._asdict(), "failed_at": parked.failed_at.isoformat()}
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
@_with_selection
@_all_option
@json_option
@with_app
def retry(app: App, ids: Sequence[str], selection: Selection, everything: bool, as_json: bool) -> None:
    """Send parked jobs again, with their counts reset."""
    _remove(admin.retry, "retried", app, ids, selection, everything, as_json)


@failed.command()
@_ids_argument
@_with_selection
@_all_option
@json_option
@with_app
def discard(app: App, ids: Sequence[str], selection: Selection, everything: bool, as_json: bool) -> None:
    """Delete parked jobs for good."""
    _remove(admin.discard, "discarded", app, ids, selection, everything, as_json)


def _remove(
    act: Callable[[Adapter, Selection, admin.Removal], None],
    verb: str,
    app: App,
    ids: Sequence[str],
    selection: Selection,
    everything: bool,
    as_json: bool,
) -> None:
    if not (ids or everything or selection != Selection()) or (ids and everything):
        raise click.UsageError("Say which jobs: give their IDs, --job GLOB, --name, --error, --queue or --all.")
    removal, failure = admin.Removal(missing=ids), None

    def remove(backend: str, adapter: Adapter) -> None:
        """A job that is on two backends, as a killed migration leaves it, is retried once."""
        if removal.missing:
            act(adapter, replace(selection, ids=set(removal.missing)), removal)

    try:
        if ids:
            failure = _on_each(app, remove)
        else:
            act(app.adapter, selection, removal)
    finally:
        if as_json:
            print_json({verb: removal.done})
        else:
            click.echo(f"{verb.capitalize()} {len(removal.done)} {'job' if len(removal.done) == 1 else 'jobs'}.")
    if not removal.done:
        _point_to_other_prefixes(app)
    if removal.missing:
        raise failure or _not_found(removal.missing)
    if removal.refused:
        raise click.ClickException(
            "\n".join(f"{id} stays parked: {printable(reason)}." for id, reason in removal.refused.items())
        )
    if removal.unreadable:
        raise click.ClickException(
            f"These messages cannot be read, and stay parked: {', '.join(removal.unreadable)}. "
            "See `unijob failed show`, then discard them or retry them with a newer unijob."
        )


def _on_each(app: App, function: Callable[[str, Adapter], object]) -> BrokerError | None:
    """Call the function for each backend. One that is down hides no other, and its error is returned."""
    adapters, failure = app.adapters, None
    for name, adapter in adapters.items():
        try:
            if implements(adapter, FailedSet) or len(adapters) == 1:
                function(name, adapter)
        except BrokerError as error:
            failure = error
    return failure


def _not_found(ids: Collection[str]) -> click.ClickException:
    listed = ", ".join(map(printable, sorted(ids)))
    return click.ClickException(f"No parked job has the ID {listed}. See `unijob failed list`.")
