"""`unijob matrix` and `unijob probe`."""

import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from unijob._adapter.protocols import Consuming, Destroying, Inspecting, implements, require
from unijob._cli.common import json_option, print_json, print_table, progress, split, with_app
from unijob._config.adapters import open_url
from unijob._config.settings import settings
from unijob._job import checks
from unijob._worker.app import App
from unijob.errors import ConfigurationError
from unijob.store import factory

if TYPE_CHECKING:
    from unijob._matrix.summary import SetUpSummary


@click.command()
@click.option(
    "--need", multiple=True, metavar="A,B", help="List the set-ups that give these columns, as in delayed,rate."
)
@click.option("--broker", metavar="NAME", help="List those on redis, rabbitmq, sqlite, postgresql or sqs.")
@click.option("--full", is_flag=True, help="Print every table, with its method.")
@json_option
@with_app
def matrix(app: App, need: Sequence[str], broker: str | None, full: bool, as_json: bool) -> None:
    """Show what each backend was measured to honour."""
    from unijob._matrix import summary
    from unijob._matrix.tables import shipped

    data, wanted = shipped(), [name.lower() for name in split(need)]
    checks.known(wanted, [column.lower() for column in summary.COLUMNS], "--need")
    checks.known([broker.lower()] if broker else [], summary.BROKERS, "--broker")
    columns, on = [name.capitalize() for name in wanted], summary.BROKERS[broker.lower()] if broker else ""
    lines = [
        line
        for line in summary.lines(data)
        if line.row["set_up"].endswith(on) and all(line.answers[column].gives for column in columns)
    ]
    if columns or broker:
        rows = [line.row | {"settings": line.settings(columns)} for line in lines]
        data = {key: data[key] for key in ("date", "machine", "versions")} | {"rows": rows}
    if as_json:
        print_json(data)
    elif full:
        _print(data)
        click.echo(f"Measured on {data['date']} with {', '.join(map(' '.join, data['versions'].items()))}.")
    elif columns:
        _print_those_that_give(lines, columns)
    else:
        _print_one_screen(lines, list(summary.BASIC))


def _print_one_screen(lines: "list[SetUpSummary]", columns: list[str]) -> None:
    def cells(line: "SetUpSummary") -> list[str]:
        answers = [line.answers[column] for column in columns]
        return [each.word + "*" * bool(each.setting) + "!" * bool(each.catches) for each in answers]

    rows = []
    for view, heading in [("alone", "Alone"), ("attached", "Attached")]:
        rows.append([heading, *columns])
        named = [line for line in lines if line.row["view"] == view]
        rows += [[" " + line.row["set_up"].replace(", django-tasks-db", ""), *cells(line)] for line in named]
    from_a_url = [cells(line) for line in lines if line.row["view"] == "URL"]
    rows += [["From a URL", *each] for at, each in enumerate(from_a_url) if each not in from_a_url[:at]]
    print_table(rows[0], rows[1:])
    click.echo("* needs a setting, ! has a catch: see --need timeout,rate,... or --full.")


def _print_those_that_give(lines: "list[SetUpSummary]", columns: list[str]) -> None:
    if not lines:
        click.echo("No set-up gives all of that.")
        return
    catches: list[str] = []

    def row(line: "SetUpSummary") -> list[str]:
        its = [catch for column in columns for catch in line.answers[column].catches]
        catches.extend(catch for catch in its if catch not in catches)
        numbers = ",".join(str(catches.index(catch) + 1) for catch in its)
        return [line.row["set_up"], line.row["view"], numbers, ", ".join(line.settings(columns)).replace("`", "")]

    print_table(["Set-up", "View", "Catch", "Settings"], list(map(row, lines)))
    for number, catch in enumerate(catches, 1):
        click.echo(click.wrap_text(f"{number}. {catch.replace('`', '')}", 80, subsequent_indent="   "))


@click.command()
@click.option("--only", multiple=True, metavar="PROBE", help="Run only these probes, named as in the JSON.")
@json_option
@with_app
def probe(app: App, only: Sequence[str], as_json: bool) -> None:
    """Measure your own URL and versions, in a namespace that is deleted afterwards."""
    from unijob._matrix.cells import disagreements
    from unijob._matrix.probes import PROBES
    from unijob._matrix.runner import Trial, run_all

    adapter, url = app.adapter, settings().backends.get(app.backend or "", settings().chosen)
    if not isinstance(url, str):
        raise ConfigurationError(
            f"A probe starts and kills workers, which it must not do to {adapter.name}. "
            "Give its broker with --url, or use `unijob check --live`."
        )
    if implements(adapter, Consuming) and not implements(adapter, Destroying):
        raise ConfigurationError(f"{adapter.name} cannot delete a probe's jobs afterwards; it needs a destroy method.")
    checks.known(split(only), PROBES, "--only")
    trials = [Trial(name, {"url": url}) for name in split(only) or PROBES]
    if implements(adapter, Inspecting):
        require(open_url(url, trials[0].name), Inspecting).counts(
            []
        )  # a broker that is down ends here, with one message
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress("Probing", len(trials)) as advance:
            run_all(trials, lanes=6, on_done=advance)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):  # a second Ctrl-C must not cut the clean-up short
            signal.signal(number, signal.SIG_IGN)
        for trial in trials if implements(adapter, Destroying) else ():
            require(used := open_url(url, trial.name), Destroying).destroy()
            if (store := factory.implied_by(used, trial.name)) and store.exists():
                store.destroy()

    results = {trial.probe: trial.result for trial in trials}
    row: dict[str, Any] = {
        "set_up": adapter.name,
        "view": "URL",
        "pool": None,
        "supplied": trials[0].supplied,
        "mended": {},
    }
    problems = disagreements(adapter.capabilities("default"), results)
    if as_json:
        print_json(row | {"results": results, "disagreements": problems})
    else:
        _print({"rows": [row | {"results": results}]})
    if problems:
        raise click.ClickException(f"{adapter.name} does not do what it declares: {'; '.join(problems)}.")


def _print(data: dict[str, Any]) -> None:
    from unijob._matrix.tables import drawn

    for title, (headings, *lines), method in drawn(data):
        click.secho(title, bold=True)
        print_table(headings, lines, whole=0)
        click.echo(f"\n{click.wrap_text(method, 100)}\n")
