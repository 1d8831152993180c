"""`unijob cancel`."""

from collections.abc import Sequence

import click

from unijob._admin.cancel import cancel_all
from unijob._admin.cancellations import cancel_and_tell
from unijob._cli.common import require_a_shared_store, with_app
from unijob._hooks.events import printable
from unijob._worker.app import App


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--job", "pattern", metavar="GLOB", help="Cancel all jobs of these names that are enqueued so far.")
@with_app
def cancel(app: App, ids: Sequence[str], pattern: str | None) -> None:
    """Cancel jobs or flows, whether they wait, run or are parked."""
    if not (ids or pattern):
        raise click.UsageError("Say which jobs: give their IDs, or --job GLOB.")
    with require_a_shared_store(app):
        if pattern:
            cancel_all([], pattern)
        if ids:
            for each in cancel_and_tell(app.adapters, ids):
                click.echo(each.text)
    if pattern:
        click.echo(f"Cancelled {printable(pattern)}.")
