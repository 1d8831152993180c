"""`unijob check`."""

import time
from collections.abc import Sequence
from datetime import timedelta

import click

from unijob import _clock
from unijob._cli.common import chosen_adapter, json_option, print_json, with_app
from unijob._config import registry
from unijob._config.settings import is_glob, settings
from unijob._run import ping
from unijob._seam.base import Adapter
from unijob._send.refusal import refusals
from unijob._wire.envelope import DEFAULT_PRIORITY, Envelope
from unijob._wire.parked import Parked
from unijob._worker.app import App
from unijob.errors import BrokerError


@click.command()
@click.option("--live", is_flag=True, help="Also send a real job through each queue, now and with a delay.")
@click.option("--wait", type=click.FloatRange(min=2), default=10, metavar="SECONDS", help="How long --live waits (10).")
@click.option("--strict", is_flag=True, help="Count a way to lose jobs as a problem.")
@json_option
@with_app
def check(app: App, live: bool, wait: float, strict: bool, as_json: bool) -> None:
    """Hold every declared job against its backend. Exits with 1 on a problem."""
    adapter = chosen_adapter()
    queues = [queue for queue in registry.known_queues() if adapter.capabilities(queue).queue]
    problems = [refusal for job in registry.jobs() for refusal in refusals(job, adapter)]
    problems += registry.idle_overrides()
    if not registry.users_jobs():
        problems.append("No jobs are loaded. Name the module that declares them with -A or UNIJOB_APP.")
    risks: list[str] = []
    try:
        if adapter.has("counts"):
            adapter.counts(queues)
        risks = adapter.risks(queues)
        if live:
            problems += _unanswered(adapter, queues, timedelta(seconds=wait))
    except BrokerError as error:
        problems.append(str(error))
    command = _worker_command(app, adapter, queues)

    if as_json:
        print_json({"backend": adapter.name, "problems": problems, "risks": risks, "worker": command})
    else:
        click.echo(f"Backend: {adapter.name}; jobs: {len(registry.users_jobs())}; queues: {', '.join(queues)}.")
        for title, lines in (("Problems", problems), ("Ways to lose or repeat a job", risks)):
            click.echo(f"\n{title}:" + ("".join(f"\n- {line}" for line in lines) or " none."))
        if command:
            click.echo(f"\nA worker for every queue:\n  {command}")
        if globs := list(filter(is_glob, settings().queues)):
            click.echo(f"Add to it the queues that you use of {', '.join(globs)}.")
    if problems or (strict and risks):
        raise SystemExit(1)


def _worker_command(app: App, adapter: Adapter, queues: Sequence[str]) -> str | None:
    if stock := adapter.worker_command(queues):
        return stock.replace("MODULE", app.modules[0].removesuffix(".py").replace("/", ".")) if app.modules else stock
    return " ".join(["unijob worker", *(f"-A {module}" for module in app.modules)]) if adapter.has("work") else None


def _unanswered(adapter: Adapter, queues: Sequence[str], patience: timedelta) -> list[str]:
    if not adapter.has("sweep_parked"):
        raise adapter._lacks("has no workers to ask")
    asked: dict[str, dict[str, Envelope]] = {}
    for queue in queues:
        can = adapter.capabilities(queue)
        first = 0 if can.priority else DEFAULT_PRIORITY  # past any backlog
        asked[queue] = {"now": ping.ask(queue, first, timedelta(), patience)}
        if can.delay:
            asked[queue]["later"] = ping.ask(queue, first, timedelta(seconds=0.5), patience)
    waiting = {envelope.id: envelope for pings in asked.values() for envelope in pings.values()}
    adapter.send(list(waiting.values()))

    def collect(parked: Parked) -> bool:
        abandoned = parked.job == ping.NAME and _clock.now() - parked.failed_at > patience  # by an interrupted check
        return waiting.pop(parked.id, None) is not None or abandoned

    deadline = time.monotonic() + patience.total_seconds() + 1  # so that no answer comes after the last look
    while waiting and time.monotonic() < deadline:
        time.sleep(0.25)
        adapter.sweep_parked(collect)

    problems, seconds = [], f"{patience.total_seconds():g} s"
    for queue, pings in asked.items():
        if pings["now"].id in waiting:
            problems.append(
                f"No worker answered on the queue {queue} within {seconds}: none reads it, or all are busy."
            )
        elif "later" in pings and pings["later"].id in waiting:
            problems.append(
                f"A delayed job on the queue {queue} did not run within {seconds}: no scheduler is running."
            )
    return problems
