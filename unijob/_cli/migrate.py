"""`unijob migrate`."""

import signal
from collections import Counter
from collections.abc import Sequence

import click

from unijob._adapter.protocols import Counts, Inspecting, require
from unijob._admin.migrate import Category, Migration
from unijob._admin.status import standing, under_prefixes
from unijob._cli.common import json_option, print_json, print_table, progress, split, with_app
from unijob._worker.app import App
from unijob.errors import ConfigurationError


@click.command()
@click.option("--from", "old", required=True, metavar="BACKEND", help="A backend's name or URL.")
@click.option("--to", "new", required=True, metavar="BACKEND", help="A backend's name or URL.")
@click.option("-q", "--queue", "given", multiple=True, metavar="QUEUE", help="Move only this queue; repeatable.")
@click.option("--job", "pattern", metavar="GLOB", help="Move only the jobs whose name matches.")
@click.option("--native", is_flag=True, help="Also convert the backend's own tasks. That may unpickle them.")
@click.option("--dry-run", is_flag=True, help="Only report.")
@json_option
@with_app
def migrate(
    app: App, old: str, new: str, given: Sequence[str], pattern: str | None, native: bool, dry_run: bool, as_json: bool
) -> None:
    """Move ready, delayed and parked jobs to another backend. Exits with 1 if a selected one could not be moved."""
    if app.backend:
        raise click.UsageError("migrate takes its backends from --from and --to; leave --backend out.")
    if given and not split(given):
        raise ConfigurationError("-q names no queue. Leave it out to move every queue.")
    migration = Migration.plan(app.name_or_url(old), app.name_or_url(new), split(given), pattern, native, dry_run)
    before = require(migration.source, Inspecting).counts(migration.queues)
    sizes = [size for each in before.values() for size in (each.ready, each.delayed, each.failed)]

    signals: list[int] = []

    def on_signal(number: int, frame: object) -> None:
        signals.append(number)
        if len(signals) > 1:
            raise KeyboardInterrupt

    def advance() -> None:
        if signals:  # only here, since a batch that is cut off would be on both backends
            raise KeyboardInterrupt
        step()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    migration.advance, held = advance, None
    try:
        with progress("Reading" if dry_run else "Moving", None if None in sizes else sum(filter(None, sizes))) as step:
            held = _held(migration.run(before))
    finally:
        _report(migration, held, as_json)
    if not app.modules and (note := under_prefixes(migration.source, old if "://" in old else None)):
        click.echo(note, err=True)
    if not migration.complete:
        raise SystemExit(1)


def _held(after: dict[str, Counts]) -> dict[str, int | None]:
    return {queue: each.running for queue, each in after.items() if each.running != 0}


def _report(migration: Migration, held: dict[str, int | None] | None, as_json: bool) -> None:
    moved, left = migration.moved, migration.left
    if as_json:
        print_json({"dry_run": migration.dry_run, "moved": _items(moved), "left": _items(left), "held": held})
        return
    verb = "Would move" if migration.dry_run else "Moved"
    rows = [[*category[:3], str(count), "0", ""] for category, count in sorted(moved.items())]
    rows += [[*category[:3], "0", str(count), category.reason] for category, count in sorted(left.items())]
    if rows:
        print_table(["Queue", "Job", "State", verb, "Left", "Reason"], rows)
    click.echo(f"From {migration.source.name}\nTo   {migration.target.name}")
    click.echo(f"{verb} {moved.total():,}" + ("." if held is None else f", and left {left.total():,}."))
    if migration.pattern and not (moved or any(category.selected for category in left)):
        click.echo(f"No job matches {migration.pattern!r}.")
    if held is not None and not (moved or left) and (note := standing(migration.source).note):
        click.echo(note)
    if running := sum(filter(None, (held or {}).values())):
        click.echo(f"Workers still hold {running:,}. Let them finish, and run this again for any retries.")
    if held and None in held.values():
        click.echo("The broker cannot tell what workers still hold. Stop them, and run this again.")
    if held is None:
        click.echo("It was cut short, and nothing is lost. Run it again to move the rest.")


def _items(counts: Counter[Category]) -> list[dict[str, object]]:
    return [{**category._asdict(), "count": count} for category, count in sorted(counts.items())]
