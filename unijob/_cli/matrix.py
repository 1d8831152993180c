"""`unijob matrix` and `unijob probe`."""

import signal
from collections.abc import Sequence
from typing import Any

import click

from unijob._adapter.protocols import Destroying, Inspecting, require
from unijob._cli.common import json_option, print_json, print_table, progress, split, with_app
from unijob._config.adapters import open_url
from unijob._config.settings import settings
from unijob._job import checks
from unijob._worker.app import App
from unijob.errors import ConfigurationError
from unijob.store import factory


@click.command()
@json_option
@with_app
def matrix(app: App, as_json: bool) -> None:
    """Show what each backend was measured to honour."""
    from unijob._matrix.tables import shipped

    data = shipped()
    if as_json:
        print_json(data)
        return
    _print(data)
    click.echo(f"Measured on {data['date']} with {', '.join(map(' '.join, data['versions'].items()))}.")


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
    if adapter.has("work") and not adapter.has("destroy"):
        raise ConfigurationError(f"{adapter.name} cannot delete a probe's jobs afterwards; it needs a destroy method.")
    checks.known(split(only), PROBES, "--only")
    trials = [Trial(name, {"url": url}) for name in split(only) or PROBES]
    if adapter.has("counts"):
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
        for trial in trials if adapter.has("destroy") else ():
            require(used := open_url(url, trial.name), Destroying).destroy()
            if trial.probe in ("limit", "schedule") and (store := factory.implied_by(used, trial.name)):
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
