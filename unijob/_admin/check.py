"""Holding every declared job against its backend."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Inspecting, require
from unijob._admin.comparison import changes
from unijob._admin.live import unanswered, unattended_schedules
from unijob._admin.translate import problems_of_adoption
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.outbox import outboxes
from unijob._enqueue.refusal import refusals
from unijob._enqueue.routing import refused_on_its_routes
from unijob._features.schedules.declaring import declared
from unijob._job.options import DEFAULT_BACKEND
from unijob._runtime import runtime
from unijob._worker.app import App, stock_command
from unijob.errors import BrokerError, ConfigurationError, UnijobError


def check(app: App, against: str | None = None, patience: timedelta | None = None) -> dict[str, Any]:
    """With `patience`, it also sends a real job through each queue, and waits so long for it."""
    report: dict[str, Any] = {}
    if against is None:
        adapters = app.adapters
        problems = [refusal for job in registry.jobs() for refusal in refused_on_its_routes(job)]
    else:
        adapters = {against: app.name_or_url(against)}
        report["jobs"] = _compared(app, adapters[against])
        problems = [refusal for job in report["jobs"].values() for refusal in job["refused"]]
    problems += registry.idle_overrides() + runtime[registry.Registry].broken_libraries
    problems += [str(registry.ambiguity(job)) for job in registry.jobs() if job.ambiguous]
    try:
        registry.require_jobs()
    except ConfigurationError as error:
        problems.append(str(error))

    store_problems, risks = _examine_store()
    problems += store_problems
    for outbox in outboxes():
        try:
            outbox.counts()
        except UnijobError as error:
            problems.append(str(error))
    commands: list[str | None] = []
    for name, adapter in adapters.items():
        queues = [queue for queue in registry.known_queues() if adapter.capabilities(queue).queue]
        its_problems, its_risks = _examine(adapter, queues, patience)
        its_problems += problems_of_adoption(adapter)
        whose = f"{name}: " if len(adapters) > 1 else ""
        problems += [whose + line for line in its_problems]
        risks += [whose + line for line in its_risks]
        commands.append(_worker_command(app, name, adapter, queues))

    problems += unattended_schedules() if patience and declared() and not store_problems else []
    backends = [adapter.name for adapter in adapters.values()]
    report |= {"backend": backends[0], "problems": problems, "risks": risks, "worker": commands[0]}
    return report | {"backends": backends, "workers": list(filter(None, commands))}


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
            require(adapter, Inspecting).counts(queues)
        return unanswered(adapter, queues, patience) if patience else [], adapter.risks(queues)
    except BrokerError as error:
        return [str(error)], []


def _examine_store() -> tuple[list[str], list[str]]:
    try:
        in_use = any(job.options.features for job in registry.jobs())
        store = settings().require_store("A schedule") if declared() else in_use and settings().opened_store
        return [], [f"The store: {risk}" for risk in store.risks()] if store else []
    except UnijobError as error:
        return [str(error)], []


def _worker_command(app: App, name: str, adapter: Adapter, queues: Sequence[str]) -> str | None:
    if stock := stock_command(adapter, queues):
        return (
            stock.replace(" MODULE", " " + app.modules[0].removesuffix(".py").replace("/", "."))
            if app.modules
            else stock
        )
    which = [] if name == DEFAULT_BACKEND else ["--url URL" if "://" in name else f"--backend {name}"]
    words = ["unijob worker", *(f"-A {module}" for module in app.modules), *which]
    return " ".join(words) if adapter.has("work") else None
