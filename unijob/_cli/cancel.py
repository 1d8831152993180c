"""`unijob cancel`."""

from collections.abc import Sequence

import click

from unijob._admin.cancel import cancel_all
from unijob._cli.common import with_app
from unijob._hooks.events import printable
from unijob._worker.app import App
from unijob.errors import ConfigurationError


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--job", "pattern", metavar="GLOB", help="Cancel all jobs of these names that are enqueued so far.")
@with_app
def cancel(app: App, ids: Sequence[str], pattern: str | None) -> None:
    """Cancel jobs or flows, whether they wait, run or are parked."""
    if not (ids or pattern):
        raise click.UsageError("Say which jobs: give their IDs, or --job GLOB.")
    if app.adapter.in_process:
        raise ConfigurationError(f"The jobs of {app.adapter.name} live in their own process; call unijob.cancel there.")
    cancel_all(ids, pattern)
    for target in filter(None, [*ids, pattern]):
        click.echo(f"Cancelled {printable(target)}.")
    if not app.modules:
        click.echo(
            "If the application has a queue_prefix or a store=, give -A, or its workers will not hear.", err=True
        )
