"""`unijob failed`: the parked jobs."""

import contextlib
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import click
import msgspec

from unijob._admin.lock import exclusively
from unijob._admin.status import under_prefixes
from unijob._cli.common import json_option, print_json, print_table, with_app
from unijob._config.settings import settings
from unijob._enqueue.routing import send_again
from unijob._features import base
from unijob._hooks.events import printable
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob._worker.app import App
from unijob.errors import MissingKey, UnreadableMessage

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
    found: list[dict[str, str | None]] = []
    _sweep(app, (), pattern, lambda parked: bool(found.append(_summary(_opened(parked)))))  # type: ignore[func-returns-value]
    found.sort(key=lambda item: str(item["failed_at"]))
    if as_json:
        print_json(found)
    elif found:
        print_table(["ID", "Job", "Queue", "Failed at (UTC)", "Error"], map(_row, found))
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
    found: list[Parked] = []
    _require_all([id], _sweep(app, [id], None, lambda parked: bool(found.append(parked))))  # type: ignore[func-returns-value]
    parked = _opened(max(found, key=lambda parked: parked.failed_at))
    details: dict[str, object] = {**_summary(parked), "message": parked.payload.decode(errors="backslashreplace")}
    with contextlib.suppress(UnreadableMessage):
        envelope = Envelope.loads(parked.payload)
        with contextlib.suppress(MissingKey):
            envelope = settings().keys.open(envelope)
        del details["message"]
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
    unreadable: list[str] = []

    def send(parked: Parked) -> bool:
        try:
            base.revived(envelope := parked.revived())
            send_again(app.adapter, envelope)
        except UnreadableMessage:
            unreadable.append(parked.id)
            return False
        return True

    _remove(app, ids, pattern, everything, send, "retried", as_json)
    if unreadable:
        raise click.ClickException(
            f"These messages cannot be read, and stay parked: {', '.join(unreadable)}. "
            "See `unijob failed show`, then discard them or retry them with a newer unijob."
        )


@failed.command()
@_ids_argument
@_job_option
@_all_option
@json_option
@with_app
def discard(app: App, ids: Sequence[str], pattern: str | None, everything: bool, as_json: bool) -> None:
    """Delete parked jobs for good."""
    _remove(app, ids, pattern, everything, lambda parked: True, "discarded", as_json)


def _opened(parked: Parked) -> Parked:
    return msgspec.structs.replace(parked, error=settings().keys.error_of(parked))


def _row(item: dict[str, str | None]) -> list[str]:
    return [cell or "?" for cell in (item | {"failed_at": str(item["failed_at"])[:19].replace("T", " ")}).values()]


def _remove(
    app: App,
    ids: Sequence[str],
    pattern: str | None,
    everything: bool,
    act: Callable[[Parked], bool],
    verb: str,
    as_json: bool,
) -> None:
    if not (ids or pattern or everything) or (ids and everything):
        raise click.UsageError("Say which jobs: give their IDs, --job GLOB or --all.")
    done: list[str] = []

    def visit(parked: Parked) -> bool:
        check_lock()
        if removed := act(parked):
            done.append(parked.id)
        return removed

    try:
        with exclusively(app.adapter) as check_lock:
            seen = _sweep(app, ids, pattern, visit)
    finally:
        if as_json:
            print_json({verb: done})
        else:
            click.echo(f"{verb.capitalize()} {len(done)} {'job' if len(done) == 1 else 'jobs'}.")
    _require_all(ids, seen)


def _sweep(app: App, ids: Sequence[str], pattern: str | None, visit: Callable[[Parked], bool]) -> set[str]:
    """Visit the selected records, and return those of `ids` that were found."""
    wanted, seen = set(ids), set()

    def select(parked: Parked) -> bool:
        if (wanted and parked.id not in wanted) or (pattern and not fnmatchcase(parked.job or "", pattern)):
            return False
        seen.update(wanted & {parked.id})
        return visit(parked)

    for id in wanted if app.adapter.has("find_parked") else ():
        app.adapter.find_parked(id, select)
    if not ids or (wanted := wanted - seen):  # a damaged record is found only by reading it
        app.adapter.sweep_parked(select)
    return seen


def _require_all(ids: Sequence[str], seen: set[str]) -> None:
    if missing := [printable(id) for id in ids if id not in seen]:
        raise click.ClickException(f"No parked job has the ID {', '.join(missing)}. See `unijob failed list`.")


def _summary(parked: Parked) -> dict[str, str | None]:
    return {
        "id": parked.id,
        "job": parked.job,
        "queue": parked.queue,
        "failed_at": parked.failed_at.isoformat(),
        "error": str(parked.error),
    }
