"""`unijob check`."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import click

from unijob._adapter.base import Adapter
from unijob._admin.comparison import changes
from unijob._admin.live import unanswered
from unijob._cli.common import json_option, name_or_url, print_json, with_app
from unijob._config import registry
from unijob._config.settings import is_glob, settings
from unijob._enqueue.refusal import refusals
from unijob._enqueue.routing import refused_on_its_routes
from unijob._features.schedules import declaring
from unijob._job.options import DEFAULT_BACKEND
from unijob._worker.app import App
from unijob.errors import BrokerError, ConfigurationError, UnijobError
from unijob.store import factory


@click.command()
@click.option("--against", metavar="BACKEND", help="Say what would change for each job on this name or URL.")
@click.option("--live", is_flag=True, help="Also send a real job through each queue, now and with a delay.")
@click.option("--wait", type=click.FloatRange(min=2), default=10, metavar="SECONDS", help="How long --live waits (10).")
@click.option("--strict", is_flag=True, help="Count a way to lose jobs as a problem.")
@json_option
@with_app
def check(app: App, against: str | None, live: bool, wait: float, strict: bool, as_json: bool) -> None:
    """Hold every declared job against its backend. Exits with 1 on a problem."""
    report: dict[str, Any] = {}
    if against is None:
        adapters = app.adapters
        problems = [refusal for job in registry.jobs() for refusal in refused_on_its_routes(job)]
    else:
        adapters = {against: name_or_url(against)}
        report["jobs"] = _compared(app, adapters[against])
        problems = [refusal for job in report["jobs"].values() for refusal in job["refused"]]
    problems += registry.idle_overrides()
    problems += [str(registry.ambiguity(job)) for job in registry.jobs() if job.ambiguous]
    try:
        registry.require_jobs()
    except ConfigurationError as error:
        problems.append(str(error))

    store_problems, risks = _examine_store()
    problems += store_problems
    commands: list[str | None] = []
    for name, adapter in adapters.items():
        queues = [queue for queue in registry.known_queues() if adapter.capabilities(queue).queue]
        its_problems, its_risks = _examine(adapter, queues, timedelta(seconds=wait) if live else None)
        whose = f"{name}: " if len(adapters) > 1 else ""
        problems += [whose + line for line in its_problems]
        risks += [whose + line for line in its_risks]
        commands.append(_worker_command(app, name, adapter, queues))

    backend = next(iter(adapters.values())).name
    report |= {"backend": backend, "problems": problems, "risks": risks, "worker": commands[0]}
    if as_json:
        print_json(report)
    else:
        _print(report, [each.name for each in adapters.values()], list(filter(None, commands)))
    if problems or (strict and risks):
        raise SystemExit(1)


def _compared(app: App, new: Adapter) -> dict[str, dict[str, list[str]]]:
    old = app.adapter
    return {
        job.name: {"refused": list(refusals(job, new)), "changes": list(changes(job, old, new))}
        for job in registry.users_jobs()
    }


def _examine(adapter: Adapter, queues: Sequence[str], patience: timedelta | None) -> tuple[list[str], list[str]]:
    """Its problems and its risks."""
    try:
        if adapter.has("counts"):
            adapter.counts(queues)
        return unanswered(adapter, queues, patience) if patience else [], adapter.risks(queues)
    except BrokerError as error:
        return [str(error)], []


def _examine_store() -> tuple[list[str], list[str]]:
    try:
        store = factory.required("A schedule") if declaring.declared else registry.any_uses_store() and factory.find()
        return [], [f"The store: {risk}" for risk in store.risks()] if store else []
    except UnijobError as error:
        return [str(error)], []


def _print(report: dict[str, Any], backends: Sequence[str], commands: Sequence[str]) -> None:
    jobs, queues = len(registry.users_jobs()), ", ".join(registry.known_queues())
    click.echo(f"Backend: {' and '.join(backends)}; jobs: {jobs}; queues: {queues}.")
    if "jobs" in report:
        click.echo("\nThere, job by job:")
    for name, found in report.get("jobs", {}).items():
        verdict = ["It would be refused; see below."] if found["refused"] else []
        click.echo(f"- {name}: {' '.join(verdict + found['changes']) or 'No change.'}")
    for title, lines in (("Problems", report["problems"]), ("Ways to lose or repeat a job", report["risks"])):
        click.echo(f"\n{title}:" + ("".join(f"\n- {line}" for line in lines) or " none."))
    if commands:
        click.echo("\n  ".join(["\nA worker for every queue:", *commands]))
    if globs := list(filter(is_glob, settings().queues)):
        click.echo(f"Add to it the queues that you use of {', '.join(globs)}.")


def _worker_command(app: App, name: str, adapter: Adapter, queues: Sequence[str]) -> str | None:
    if stock := adapter.worker_command(queues):
        return stock.replace("MODULE", app.modules[0].removesuffix(".py").replace("/", ".")) if app.modules else stock
    which = [] if name == DEFAULT_BACKEND else ["--url URL" if "://" in name else f"--backend {name}"]
    words = ["unijob worker", *(f"-A {module}" for module in app.modules), *which]
    return " ".join(words) if adapter.has("work") else None
