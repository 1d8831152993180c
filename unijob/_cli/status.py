"""`unijob status`."""

from dataclasses import asdict

import click

from unijob._admin import status as admin
from unijob._admin.problems import problems
from unijob._admin.showing import UNKNOWN, span
from unijob._admin.status import Standing
from unijob._admin.workers import workers
from unijob._cli.common import json_option, print_json, print_table, with_app
from unijob._features.heartbeats.records import Beat
from unijob._hooks.events import printable
from unijob._worker.app import App
from unijob.errors import ConfigurationError, StoreError

_PAUSED = {True: "yes", False: "no", None: UNKNOWN}
_NOT_IN_THE_TABLE = ("store", "unserved", "latency", "schedule")
_VERDICTS = {True: "Drained.", False: "Not drained.", None: "Cannot tell whether it is drained."}


@click.command()
@json_option
@with_app
def status(app: App, as_json: bool) -> None:
    """Count the jobs in each queue of each backend, and say whether it is drained."""
    adapters = app.adapters
    found, blocked = admin.status(adapters, prefix_known=bool(app.modules)), admin.blocked()
    alive, untaken = _live_workers(), admin.untaken_rows()
    wrong = problems(adapters, found, alive)
    if as_json:
        backends = {name: {"backend": adapters[name].name, **asdict(each)} for name, each in found.items()}
        print_json(
            {
                "queues": next(iter(backends.values()))["queues"],
                "backends": backends,
                "problems": [each.text for each in wrong],
                "blocked": blocked,
                "workers": None if alive is None else len(alive),
                "untaken": untaken,
            }
        )
    else:
        for name, each in found.items():
            if len(found) > 1:
                click.secho(f"\n{name}: {adapters[name].name}", bold=True)
            _print(each)
        if unused := admin.idle_pauses(found):
            click.echo(f"Also paused, though no queue has that name: {', '.join(unused)}.")
        if blocked != 0:
            click.echo(f"Waiting for a limit or a rate, in the store: {UNKNOWN if blocked is None else blocked}.")
        if untaken:
            listed = ", ".join(f"{count:,} of {printable(job)}" for job, count in untaken.items())
            click.echo(f"In the outbox, and taken by no worker: {listed}. Start a worker of their application.")
        if alive == [] and not all(each.drained for each in found.values()):
            click.echo("No worker is running.")
        for problem in wrong:
            if problem.kind in _NOT_IN_THE_TABLE:
                click.echo(printable(problem.text))
    if failures := [name for name, each in found.items() if not each.answered]:
        raise click.ClickException(f"These backends did not answer: {', '.join(failures)}.")


def _live_workers() -> list[Beat] | None:
    try:
        return workers()
    except (ConfigurationError, StoreError):
        return None


def _print(found: Standing) -> None:
    rows = []
    for queue, each in found.queues.items():
        counts = (each.ready, each.delayed, each.running, each.failed)
        shown = [UNKNOWN if count is None else str(count) for count in counts]
        rows.append([queue, *shown, span(each.latency), _PAUSED[each.paused]])
    if rows:
        print_table(["Queue", "Ready", "Delayed", "Running", "Failed", "Latency", "Paused"], rows)
    if any(UNKNOWN in row for row in rows):
        click.echo("? means that the broker cannot tell.")
    click.echo(" ".join(filter(None, [_VERDICTS[found.drained], found.note])))
