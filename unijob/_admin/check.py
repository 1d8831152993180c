"""Holding every declared job against its backend."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Consuming, Inspecting, Vetting, implements, require
from unijob._admin.comparison import changes
from unijob._admin.live import unanswered, unattended_schedules
from unijob._admin.translate import problems_of_adoption
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._enqueue.outbox import outboxes
from unijob._enqueue.refusal import queues_in_use, refusals
from unijob._enqueue.routing import backends_of, refused_on_its_routes
from unijob._features.schedules.declaring import declared
from unijob._hooks import context
from unijob._job.options import DEFAULT_BACKEND
from unijob._runtime import runtime
from unijob._worker.app import App, Framework, stock_command
from unijob.errors import BrokerError, ConfigurationError, UnijobError


def check(app: App, against: str | None = None, patience: timedelta | None = None) -> dict[str, Any]:
    """With `patience`, it also sends a real job through each queue, and waits so long for it."""
    report: dict[str, Any] = {}
    problems: list[str] = []
    if against is None:
        adapters = app.adapters
        for job in registry.jobs():
            problems += refused_on_its_routes(job)
    else:
        adapters = {against: app.name_or_url(against)}
        report["jobs"] = _compared(app, adapters[against])
        for comparison in report["jobs"].values():
            problems += comparison["refused"]
    problems += _problems_of_declarations()
    for tasks in registry.bridges():
        problems += tasks.bridge.problems()
    store_problems, store_risks = _examine_store()
    problems += store_problems
    problems += _problems_of_outboxes()

    risks: list[str] = []
    commands: list[str | None] = []
    for name, adapter in adapters.items():
        queues = queues_in_use(adapter)
        its_problems, its_risks = _examine(adapter, queues, patience)
        its_problems += problems_of_adoption(adapter)
        whose = f"{name}: " if len(adapters) > 1 else ""
        problems += [whose + line for line in its_problems]
        # An adapter that keeps jobs in the store repeats the store's risks.
        risks += [whose + line for line in its_risks if line not in store_risks]
        commands.append(_worker_command(app, name, adapter, queues))
    risks += [f"The store: {risk}" for risk in store_risks]
    risks += _questions_on_carried_values()

    if patience and declared() and not store_problems:
        problems += unattended_schedules()
    backends = [adapter.name for adapter in adapters.values()]
    return {
        **report,
        "backend": backends[0],
        "problems": problems,
        "risks": risks,
        "bridge": _notes_on_bridges(per_task=against is None),
        "worker": commands[0],
        "backends": backends,
        "workers": [command for command in commands if command],
    }


def _notes_on_bridges(*, per_task: bool) -> list[str]:
    """Say what differs for the bridged tasks. A sentence is given once, however many tasks it is true of."""
    names_by_change = defaultdict(list)
    if per_task:
        for job in registry.users_jobs():
            for change in job.changes():
                names_by_change[change].append(job.name)
            if _has_idle_overrides(job):
                names_by_change["It is routed natively, where its overrides have no effect."].append(job.name)
    notes = [f"{', '.join(names)}: {change}" for change, names in names_by_change.items()]
    for tasks in registry.bridges():
        notes += tasks.bridge.notes()
    return notes


def _has_idle_overrides(job: Declaration) -> bool:
    if not job.bridge or not set(settings().overridden_options(job.name)) - {"backend"}:
        return False
    return any(job.bridge.is_own(settings().named(name)) for name in backends_of(job.options))


def _compared(app: App, new: Adapter) -> dict[str, dict[str, list[str]]]:
    old = app.adapter
    return {
        job.name: {"refused": list(refusals(job, new)), "changes": list(changes(job, old, new))}
        for job in registry.users_jobs()
    }


def _problems_of_declarations() -> list[str]:
    problems = registry.idle_overrides() + runtime[registry.Registry].broken_libraries
    problems += [str(registry.ambiguity(job)) for job in registry.jobs() if job.ambiguous]
    try:
        registry.require_jobs()
    except ConfigurationError as error:
        problems.append(str(error))
    return problems


def _problems_of_outboxes() -> list[str]:
    problems = []
    for outbox in outboxes():
        try:
            outbox.counts()
        except UnijobError as error:
            problems.append(str(error))
    return problems


def _questions_on_carried_values() -> list[str]:
    """They are asked once, of the first job that may drop one call for another."""
    for job in registry.jobs():
        limit = job.options.limit
        if job.options.debounce or (limit and limit.on_conflict == "discard"):
            return context.open_questions(job.name)
    return []


def _examine(adapter: Adapter, queues: Sequence[str], patience: timedelta | None) -> tuple[list[str], list[str]]:
    """Return a backend's problems and its risks."""
    try:
        # This comes first, since a server may refuse the counts too, and would not say what else is missing.
        missing = require(adapter, Vetting).missing_rights(queues) if implements(adapter, Vetting) else []
        if missing:
            return missing, []
        if implements(adapter, Inspecting):
            require(adapter, Inspecting).counts(queues)
        problems = unanswered(adapter, queues, patience) if patience else []
        return problems, adapter.risks(queues)
    except BrokerError as error:
        return [str(error)], []


def _examine_store() -> tuple[list[str], list[str]]:
    """Return the store's problems and its risks.

    Any job can be paused or cancelled, so the risks always count. An outage is a problem only if a job needs the store.
    """
    is_needed = bool(declared()) or any(job.options.features for job in registry.jobs())
    try:
        store = settings().require_store("A schedule") if declared() else settings().opened_store
        if store is None or not (is_needed or store.exists()):
            return [], []
        # Without these a worker cannot read its cancels and pauses, and starts no job.
        missing = store.missing_rights()
        return missing, [] if missing else store.risks()
    except UnijobError as error:
        problems = [str(error)] if is_needed else []
        return problems, []


def _worker_command(app: App, name: str, adapter: Adapter, queues: Sequence[str]) -> str | None:
    stock = stock_command(adapter, queues)
    if stock and app.modules:
        module = app.modules[0].removesuffix(".py").replace("/", ".")
        return stock.replace(" MODULE", f" {module}")
    if stock:
        return stock
    if not implements(adapter, Consuming):
        return None
    framework = runtime[Framework]
    words = [f"{framework.command} worker", *(f"-A {each}" for each in app.modules if each not in framework.modules)]
    if "://" in name:
        words.append("--url URL")
    elif name != DEFAULT_BACKEND:
        words.append(f"--backend {name}")
    if registry.bridges():  # those who come from the host's worker are used to naming its queues
        words.append(f"-q {','.join(queues)}")
    return " ".join(words)
