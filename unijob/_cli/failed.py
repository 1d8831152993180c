"""`unijob failed`: the parked jobs."""

from collections.abc import Callable, Collection, Sequence

import click

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import FailedSet, implements
from unijob._admin import failed as admin
from unijob._admin.failed import Selection
from unijob._admin.status import under_prefixes
from unijob._cli.common import json_option, print_json, print_table, with_app
from unijob._hooks.events import printable
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob._worker.app import App
from unijob.errors import BrokerError

_job_option = click.option("--job", "pattern", metavar="GLOB", help="Select the jobs whose name matches.")
_all_option = click.option("--all", "everything", is_flag=True, help="Select every parked job of one backend.")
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
    """List the parked jobs of every backend, oldest first."""
    found: list[tuple[str, admin.Summary]] = []
    failure = _on_each(app, lambda name, at: found.extend((name, it) for it in admin.every(at, Selection((), pattern))))
    found.sort(key=lambda each: each[1].failed_at)
    if as_json:
        print_json([each._asdict() | {"backend": name} for name, each in found])
    elif found:
        several = len(app.adapters) > 1
        rows = (
            [id, *[name][:several], job or admin.UNREADABLE, queue, at[:19].replace("T", " "), error]
            for name, (id, job, queue, at, error) in found
        )
        print_table(["ID", *["Backend"][:several], "Job", "Queue", "Failed at (UTC)", "Error"], rows)
    elif not failure:
        click.echo("No parked jobs.")
    if failure:
        raise failure
    if not (found or app.modules) and (note := under_prefixes(app.adapter)):
        click.echo(note, err=True)


@failed.command()
@click.argument("id")
@json_option
@with_app
def show(app: App, id: str, as_json: bool) -> None:
    """Show one parked job, with its arguments and traceback."""
    found: list[tuple[Parked, Envelope | None]] = []
    failure = _on_each(app, lambda name, adapter: found.extend(filter(None, [admin.get(adapter, id)])))
    if not found:
        raise failure or _not_found([id])
    parked, envelope = max(found, key=lambda each: each[0].failed_at)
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
    removal, failure = admin.Removal(missing=ids), None

    def remove(name: str, adapter: Adapter) -> None:
        """A job that is on two backends, as a killed migration leaves it, is retried once."""
        if removal.missing:
            act(adapter, Selection(set(removal.missing), pattern), removal)

    try:
        if ids:
            failure = _on_each(app, remove)
        else:
            act(app.adapter, Selection((), pattern), removal)
    finally:
        if as_json:
            print_json({verb: removal.done})
        else:
            click.echo(f"{verb.capitalize()} {len(removal.done)} {'job' if len(removal.done) == 1 else 'jobs'}.")
    if not (removal.done or app.modules) and (note := under_prefixes(app.adapter)):
        click.echo(note, err=True)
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
    """A backend that is down hides no other. Returns its error."""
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
