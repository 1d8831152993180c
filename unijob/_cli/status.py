"""`unijob status`."""

from dataclasses import asdict, astuple

import click

from unijob._admin.status import Standing, standing
from unijob._cli.common import json_option, print_json, print_table, with_app
from unijob._config import registry
from unijob._worker.app import App
from unijob.errors import BrokerError, StoreError
from unijob.store import factory

_VERDICTS = {True: "Drained.", False: "Not drained.", None: "Cannot tell whether it is drained."}


@click.command()
@json_option
@with_app
def status(app: App, as_json: bool) -> None:
    """Count the jobs in each queue of each backend, and say whether it is drained."""
    adapters, found, failures = app.adapters, {}, []
    for name, adapter in adapters.items():
        if len(adapters) == 1:
            found[name] = standing(adapter, prefix_known=bool(app.modules))
        elif not adapter.has("counts"):
            found[name] = Standing({}, None, "It cannot be counted from another process.")
        else:
            try:
                found[name] = standing(adapter)
            except BrokerError as error:  # the others are still worth seeing
                found[name] = Standing({}, None, str(error))
                failures.append(name)

    blocked = _blocked()

    if as_json:
        backends = {name: {"backend": adapters[name].name, **asdict(each)} for name, each in found.items()}
        print_json({"queues": next(iter(backends.values()))["queues"], "backends": backends, "blocked": blocked})
    else:
        for name, each in found.items():
            if len(found) > 1:
                click.secho(f"\n{name}: {adapters[name].name}", bold=True)
            _print(each)
        if blocked != 0:
            click.echo(f"Waiting for a limit, in the store: {'?' if blocked is None else blocked}.")
    if failures:
        raise click.ClickException(f"These backends did not answer: {', '.join(failures)}.")


def _blocked() -> int | None:
    store = factory.find() if any(job.options.limit for job in registry.jobs()) else None
    try:
        return store.in_lines() if store else 0
    except StoreError:
        return None


def _print(found: Standing) -> None:
    rows = [[queue, *("?" if n is None else str(n) for n in astuple(each))] for queue, each in found.queues.items()]
    if rows:
        print_table(["Queue", "Ready", "Delayed", "Running", "Failed"], rows)
    if any("?" in row for row in rows):
        click.echo("? means that the broker cannot tell.")
    click.echo(" ".join(filter(None, [_VERDICTS[found.drained], found.note])))
