"""`unijob check`."""

from datetime import timedelta
from typing import Any

import click

from unijob._admin import check as admin
from unijob._cli.common import json_option, print_json, with_app
from unijob._config import registry
from unijob._config.settings import is_glob, settings
from unijob._worker.app import App


@click.command()
@click.option("--against", metavar="BACKEND", help="Say what would change for each job on this name or URL.")
@click.option("--live", is_flag=True, help="Also send a real job through each queue, now and with a delay.")
@click.option("--wait", type=click.FloatRange(min=2), default=10, metavar="SECONDS", help="How long --live waits (10).")
@click.option("--strict", is_flag=True, help="Count a way to lose jobs as a problem.")
@json_option
@with_app
def check(app: App, against: str | None, live: bool, wait: float, strict: bool, as_json: bool) -> None:
    """Hold every declared job against its backend. Exits with 1 on a problem."""
    report = admin.check(app, against, timedelta(seconds=wait) if live else None)
    if as_json:
        print_json(report)
    else:
        _print(report)
    if report["problems"] or (strict and report["risks"]):
        raise SystemExit(1)


def _print(report: dict[str, Any]) -> None:
    backends = " and ".join(report["backends"])
    queues = ", ".join(registry.known_queues())
    click.echo(f"Backend: {backends}; jobs: {len(registry.users_jobs())}; queues: {queues}.")
    if "jobs" in report:
        click.echo("\nThere, job by job:")
    for name, found in report.get("jobs", {}).items():
        verdict = ["It would be refused; see below."] if found["refused"] else []
        click.echo(f"- {name}: {' '.join(verdict + found['changes']) or 'No change.'}")
    if report["bridge"]:
        _print_list("On the bridge", report["bridge"])
    _print_list("Problems", report["problems"])
    _print_list("Ways to lose or repeat a job", report["risks"])
    if report["workers"]:
        click.echo("\nA worker for every queue:")
    for command in report["workers"]:
        click.echo(f"  {command}")
    globs = [queue for queue in settings().queues if is_glob(queue)]
    if globs:
        click.echo(f"Add to it the queues that you use of {', '.join(globs)}.")


def _print_list(title: str, lines: list[str]) -> None:
    click.echo(f"\n{title}:" if lines else f"\n{title}: none.")
    for line in lines:
        click.echo(f"- {line}")
