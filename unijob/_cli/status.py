"""`unijob status`."""

from dataclasses import asdict, astuple

import click

from unijob._cli.common import chosen_adapter, json_option, print_json, print_table, with_app
from unijob._config import registry
from unijob._worker.app import App


@click.command()
@json_option
@with_app
def status(app: App, as_json: bool) -> None:
    """Count the jobs in each queue."""
    adapter = chosen_adapter()
    counts = adapter.counts(sorted({*registry.known_queues(), *adapter.queues()}))
    if as_json:
        print_json({"queues": {queue: asdict(each) for queue, each in counts.items()}})
        return
    rows = [[queue, *("?" if n is None else str(n) for n in astuple(each))] for queue, each in counts.items()]
    print_table(["Queue", "Ready", "Delayed", "Running", "Failed"], rows)
    if any("?" in row for row in rows):
        click.echo("? means that the broker cannot tell.")
