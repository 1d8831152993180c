"""The command `unijob matrix` shows the shipped measurements, and `unijob probe` makes them on the user's broker."""

import signal
import textwrap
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

if TYPE_CHECKING:  # the matrix is imported only by these commands, so that the others start quickly
    from unijob._matrix.summary import Ability, SetUpSummary, WorkerCommand

_WIDTH = 80
_PROBES_AT_ONCE = 6
_VIEWS = {"alone": "Alone", "attached": "Attached", "URL": "From a URL"}
_SHORT_TITLES = {"django.tasks, django-tasks-db": "django.tasks", "Procrastinate, PostgreSQL": "Procrastinate"}


@click.command()
@click.option(
    "--need",
    multiple=True,
    metavar="A,B",
    help="List the worker commands that give all of these columns: async, queues, delayed, priorities, timeout, "
    "retries, kills, cancel, rate, flows, asyncio or monitors.",
)
@click.option("--broker", metavar="NAME", help="Keep to the set-ups on redis, rabbitmq, sqlite, postgresql or sqs.")
@click.option("--full", is_flag=True, help="Print every table, with its method.")
@json_option
@with_app
def matrix(app: App, need: Sequence[str], broker: str | None, full: bool, as_json: bool) -> None:
    """Show what each backend was measured to honour."""
    from unijob._matrix import summary
    from unijob._matrix.tables import shipped

    needed = [name.lower() for name in split(need)]
    checks.known(needed, [column.lower() for column in summary.COLUMNS], "--need")
    columns = [name.capitalize() for name in dict.fromkeys(needed)]
    data = shipped()
    summaries = summary.lines(data)
    topics = list(needed)
    if broker:
        broker = broker.lower()
        checks.known([broker], summary.BROKERS, "--broker")
        summaries = [each for each in summaries if broker in each.row["brokers"]]
        topics.append(broker)

    candidates = [each.command_for(columns) for each in summaries]
    commands = [command for command in candidates if command]
    if topics:
        rows = [each.row | {"command": each.line(columns), "settings": each.settings(columns)} for each in commands]
        data = {key: data[key] for key in ("date", "machine", "versions")} | {"rows": rows}

    if as_json:
        print_json(data)
    elif full:
        _print_in_full(data)
        versions = ", ".join(f"{name} {version}" for name, version in data["versions"].items())
        click.echo(f"Measured on {data['date']} with {versions}.")
    elif columns:
        _print_advice(topics)
        _print_commands(commands, columns)
    elif broker:
        _print_advice(topics)
        _print_with_notes(summaries)
    else:
        _print_one_screen(summaries)


def _print_advice(topics: list[str]) -> None:
    from unijob._matrix import advice

    for each in advice.on(topics):
        click.echo(f"{_wrapped(each.text)}\n")


def _print_one_screen(summaries: "list[SetUpSummary]") -> None:
    from unijob._matrix.summary import BASIC, UNMEASURED, alike_as_one

    columns, rows = list(BASIC), []
    for view, heading in _VIEWS.items():
        in_view = [each for each in summaries if each.row["view"] == view]
        if view == "URL":
            in_view = alike_as_one(in_view, columns)
        else:
            rows.append([heading, *columns])
        for each in in_view:
            title = _short_title(each) if view == "URL" else f" {_short_title(each)}"
            if each.row.get("needs"):
                title += "*"
            rows.append([title, *(_marked(each.answers[column]) for column in columns)])
    print_table(rows[0], rows[1:])
    click.echo("* needs a setting, ! has a catch. Ask with --broker sqs or --need kills,asyncio.")
    if any(UNMEASURED in row for row in rows):
        click.echo(f"{UNMEASURED} was not measured.")


def _short_title(summary: "SetUpSummary") -> str:
    title: str = summary.row["set_up"]
    return _SHORT_TITLES.get(title, title)


def _marked(answer: "Ability") -> str:
    marked = answer.word
    if answer.needs:
        marked += "*"
    if answer.catches:
        marked += "!"
    return marked


def _print_with_notes(summaries: "list[SetUpSummary]") -> None:
    """Print the first table for a few set-ups, with each setting and each catch spelled out."""
    from unijob._matrix.summary import BASIC, footnoted

    columns = [column for column in BASIC if column != "Async"]  # every set-up that has a broker gives that
    notes: list[str] = []
    rows = []
    for view, heading in _VIEWS.items():
        in_view = [each for each in summaries if each.row["view"] == view]
        if not in_view:
            continue
        rows.append([heading, *columns])
        for each, (title, *cells) in zip(in_view, footnoted(in_view, columns, notes, "{} [{}]"), strict=True):
            rows.append([" " + title.replace(each.row["set_up"], _short_title(each)), *cells])
    print_table(rows[0], rows[1:])
    _print_notes(notes)


def _print_commands(commands: "list[WorkerCommand]", columns: list[str]) -> None:
    """Print each set-up that gives these columns, and under it the command that starts such a worker."""
    from unijob._matrix.summary import numbered

    if not commands:
        click.echo("No set-up gives all of that with one worker command.")
        return
    catches: list[str] = []
    rows = []
    for command in commands:
        its_catches = [catch for column in columns for catch in command.answers[column].catches]
        numbers = ",".join(map(str, numbered(its_catches, catches)))
        settings = ", ".join(command.settings(columns)).replace("`", "")
        rows.append([command.row["set_up"], command.row["view"], numbers, settings])

    # A column for the commands would not fit a terminal, and `print_table` has no place for a line between rows.
    headings = ["Set-up", "View", "Catch", "Settings"]
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    click.echo(_aligned(headings, widths))
    for command, row in zip(commands, rows, strict=True):
        click.echo(_aligned(row, widths))
        click.echo(f"    $ {command.line(columns)}")
    _print_notes(catches)

    unchecked = [f"{each.row['set_up']} ({each.row['view']})" for each in commands if not each.is_checked(columns)]
    if unchecked:
        click.echo(_wrapped(f"Each column was measured, but not all on one worker, for: {'; '.join(unchecked)}."))


def _aligned(cells: list[str], widths: list[int]) -> str:
    return "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip()


def _print_notes(notes: list[str]) -> None:
    if notes:
        click.echo()
    for number, note in enumerate(notes, 1):
        click.echo(_wrapped(f"{number}. {note.replace('`', '')}", indent="   "))


def _wrapped(text: str, indent: str = "") -> str:
    """Wrap only at spaces, so that a URL or a flag can be copied."""
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


@click.command()
@click.option("--only", multiple=True, metavar="PROBE", help="Run only these probes, named as in the JSON.")
@json_option
@with_app
def probe(app: App, only: Sequence[str], as_json: bool) -> None:
    """Measure your own URL and versions, in a namespace that is deleted afterwards."""
    from unijob._matrix.cells import disagreements
    from unijob._matrix.probes import PROBES
    from unijob._matrix.runner import Trial, run_all

    adapter = app.adapter
    url = settings().backends.get(app.backend or "", settings().chosen)
    if not isinstance(url, str):
        raise ConfigurationError(
            f"A probe starts and kills workers, which it must not do to {adapter.name}. "
            "Give its broker with --url, or use `unijob check --live`."
        )
    if implements(adapter, Consuming) and not implements(adapter, Destroying):
        raise ConfigurationError(f"{adapter.name} cannot delete a probe's jobs afterwards; it needs a destroy method.")
    names = split(only)
    checks.known(names, PROBES, "--only")
    trials = [Trial(name, {"url": url}) for name in names or PROBES]
    if implements(adapter, Inspecting):
        # A broker that is down ends the command here, with one message and not one for each probe.
        require(open_url(url, trials[0].name), Inspecting).counts([])

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up, as after Ctrl-C
    try:
        with progress("Probing", len(trials)) as advance:
            run_all(trials, lanes=_PROBES_AT_ONCE, on_done=advance)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):  # a second Ctrl-C must not cut the clean-up short
            signal.signal(number, signal.SIG_IGN)
        if implements(adapter, Destroying):
            for trial in trials:
                _delete_namespace(url, trial.name)

    results = {trial.probe: trial.result for trial in trials}
    row: dict[str, Any] = {
        "set_up": adapter.name,
        "view": "URL",
        "pool": None,
        "supplied": trials[0].supplied,
        "mended": {},
        "results": results,
    }
    problems = disagreements(adapter.capabilities("default"), results)
    if as_json:
        print_json(row | {"disagreements": problems})
    else:
        _print_in_full({"rows": [row]})
    if problems:
        raise click.ClickException(f"{adapter.name} does not do what it declares: {'; '.join(problems)}.")


def _delete_namespace(url: str, prefix: str) -> None:
    """Delete what one probe left on the broker, and in the store that the broker implies."""
    adapter = open_url(url, prefix)
    require(adapter, Destroying).destroy()
    store = factory.implied_by(adapter, prefix)
    if store and store.exists():
        store.destroy()


def _print_in_full(data: dict[str, Any]) -> None:
    from unijob._matrix.tables import drawn

    for title, (headings, *lines), method in drawn(data):
        click.secho(title, bold=True)
        print_table(headings, lines, whole=0)
        click.echo(f"\n{click.wrap_text(method, 100, preserve_paragraphs=True)}\n")
