"""The declared jobs and their queues. A message can name nothing else."""

import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any, Protocol

from unijob._adapter.base import Adapter
from unijob._adapter.bridge import Bridge
from unijob._config.settings import Settings, is_glob, settings
from unijob._job import checks
from unijob._job.identity import Identity
from unijob._job.options import Options
from unijob._job.outcome import Outcome
from unijob._runtime import runtime
from unijob._serialization.arguments import ArgumentCodec
from unijob._serialization.envelope import DEFAULT_QUEUE, Envelope
from unijob.errors import ConfigurationError, InvalidOption, suggestion


class Declaration:
    """A function with its name and options."""

    bridge: Bridge | None = None
    """For a host's own task, this is the bridge that carries it."""
    taken_over = False
    """Whether it is such a task, and a job has its name. That job has the overrides, and is handed the message."""

    def __init__(self, name: str, function: Callable[..., Any], declared: Options, origin: str) -> None:
        self.name = name
        self.function = function
        self.declared = declared
        self.origin = origin
        self.identity = Identity.of(function)
        self.ambiguous = False
        """Whether another function had this name before it. A message could mean either."""
        self.codec = ArgumentCodec(name, function)
        self.is_async = inspect.iscoroutinefunction(function)
        self.keeps_call = False
        """Whether its result also holds its arguments and context."""
        self._resolved: tuple[Settings, Options] | None = None

    @property
    def options(self) -> Options:
        """The declared options under the host's overrides."""
        current = settings()
        if self._resolved is None or self._resolved[0] is not current:
            self._resolved = current, current.override(self.name, self.declared)
        return self._resolved[1]

    @property
    def first_name(self) -> str:
        """The name that it had before any rename. What the store keeps of it goes by this one."""
        aliases = self.options.aliases
        return aliases[0] if aliases else self.name

    def refusals(self, adapter: Adapter) -> Iterable[Exception]:
        """Say why it cannot run on that backend at all, whatever the options of a call."""
        return ()

    def around_run(self, envelope: Envelope, adapter: Adapter, proceed: Callable[[], Outcome]) -> Outcome:
        """Stand around the run of a bridged task, in the job's own process."""
        return proceed()

    def changes(self) -> Sequence[str]:
        """Give a sentence for each way in which a bridged task differs from what its host's worker did."""
        return ()


class HostsTasks(Protocol):
    """The jobs that stand for the tasks of one bridged host."""

    bridge: Bridge
    loaded: bool

    def load(self) -> None: ...

    def all(self) -> list[Declaration]: ...

    def find(self, name: str) -> Declaration | None: ...

    def queues(self) -> Iterable[str]: ...

    def adapter_for(self, adapter: Adapter) -> Adapter:
        """Return what sends the tasks that are routed to that backend. On the host's own, they become native again."""

    def carry(self, content: bytes, queue: str) -> Envelope:
        """Make the job for a message that waits on the host's own broker."""


@dataclass
class Registry:
    jobs: dict[str, Declaration] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    bridged: dict[str, HostsTasks] = field(default_factory=dict)
    workers_imports: list[str] = field(default_factory=list)
    """The modules that a framework has yet to import in a process that runs jobs."""
    frameworks_queues: set[str] = field(default_factory=set)
    named_queues: tuple[Settings, frozenset[str]] | None = None
    libraries_loaded: bool = False
    broken_libraries: list[str] = field(default_factory=list)


def add(job: Declaration) -> None:
    known = runtime[Registry]
    for name in (job.name, *job.declared.aliases):
        other = known.jobs.get(known.aliases.get(name, name))
        # The same function may come twice: a module is reloaded, or runs as __main__ and is imported too.
        if other and other.origin != job.origin:
            raise ConfigurationError(
                f"{job.origin} and {other.origin} both claim the job name {name!r}; change one's name= or aliases=."
            )
        if other and other.identity.wrapped != job.identity.wrapped:
            raise ConfigurationError(
                f"{', '.join(job.identity.wrapped)} and {', '.join(other.identity.wrapped)} both claim the job name "
                f"{name!r}; give each its own name=, or use functools.wraps in their decorator."
            )
        if other and (other.ambiguous or other.identity != job.identity):
            job.ambiguous = True
        if other and other.function is job.function and other.name == job.name and other.declared != job.declared:
            raise ConfigurationError(f"{job.origin} is declared twice with different options; give each its own name=.")
    known.jobs[job.name] = job
    known.aliases.update(dict.fromkeys(job.declared.aliases, job.name))
    known.named_queues = None


def jobs() -> list[Declaration]:
    """List the declared jobs, and the bridged tasks once those are loaded."""
    found = list(runtime[Registry].jobs.values())
    for tasks in bridges():
        found += tasks.all()
    return found


def bridges() -> list[HostsTasks]:
    return list(runtime[Registry].bridged.values())


def bridge_named(name: str | None) -> HostsTasks | None:
    return runtime[Registry].bridged.get(name) if name else None


def users_jobs() -> list[Declaration]:
    """List the jobs without those that come with unijob."""
    return [job for job in jobs() if not job.name.startswith("unijob.")]


def find(name: str) -> Declaration | None:
    """Find the job that has this name or alias, or else the bridged task."""
    known = runtime[Registry]
    if job := known.jobs.get(name):
        return job
    for tasks in known.bridged.values():  # before the aliases, since those take a search through every job
        task = tasks.find(name)
        if task and not task.taken_over:
            return task
    return find_job(name)


def find_job(name: str) -> Declaration | None:
    declared = runtime[Registry].jobs
    if job := declared.get(name):
        return job
    load_libraries()
    return declared.get(name) or next((job for job in declared.values() if name in job.options.aliases), None)


def job_of(envelope: Envelope) -> Declaration | None:
    """Find what a worker runs for this message. A job's arguments and a host's message cannot stand for each other."""
    if envelope.bridge:
        known = runtime[Registry]
        tasks = known.bridged.get(envelope.bridge)
        if known.workers_imports or not (tasks and tasks.loaded):
            load_for_workers()
            tasks = known.bridged.get(envelope.bridge)
        return tasks.find(envelope.job) if tasks else None
    job = find_job(envelope.job)
    if job:
        return job
    load_for_workers()
    return find_job(envelope.job)


def options_of(name: str) -> Options:
    """Return a job's options. One that is not loaded here has those that the overrides give it."""
    job = find(name)
    return job.options if job else settings().override(name, Options())


def job_names() -> list[str]:
    """List every name and alias by which a message can ask for one of the user's jobs."""
    load_for_workers()
    return [name for job in users_jobs() if not job.bridge for name in (job.name, *job.options.aliases)]


def require_jobs() -> None:
    if not users_jobs():
        raise ConfigurationError("No jobs are loaded. Name the module that declares them with -A or UNIJOB_APP.")


def load_libraries() -> None:
    """Import the modules that installed packages list under the `unijob.jobs` entry point."""
    if not runtime[Registry].libraries_loaded:
        from importlib.metadata import entry_points

        for entry in entry_points(group="unijob.jobs"):
            try:
                entry.load()
            except Exception as error:  # its jobs wait, as any unknown ones do
                said = f"The jobs of {entry.value} cannot be loaded: {type(error).__name__}: {error}"
                runtime[Registry].broken_libraries.append(said)
                logging.getLogger("unijob").warning("%s", said, exc_info=True)
        runtime[Registry].libraries_loaded = True


def import_in_workers(module: str) -> None:
    """Have workers import a module that may declare jobs. A process that sends them has imported it anyway."""
    runtime[Registry].workers_imports.append(module)


def load_for_workers() -> None:
    """Import all that a worker needs. A process that only sends jobs does without a host's task modules."""
    load_libraries()
    for module in runtime[Registry].workers_imports:
        try:
            import_module(module)
        except Exception as error:  # it may be an installed app's, and need a queue that the project does not have
            logging.getLogger("unijob").info("%s is not loaded: %s: %s", module, type(error).__name__, error)
    runtime[Registry].workers_imports = []
    for tasks in bridges():
        tasks.load()


def require_current(job: Declaration) -> None:
    """Refuse a job that a factory has made again under its name, since a worker would run the other function."""
    current = runtime[Registry].jobs.get(job.name, job)
    if current is job or job.bridge:
        return
    another_object = getattr(job.function, "__self__", None) is not getattr(current.function, "__self__", None)
    same_method = getattr(job.function, "__func__", None) is getattr(current.function, "__func__", None)
    if "<locals>" in job.origin or current.identity != job.identity or (same_method and another_object):
        raise ambiguity(job)


def ambiguity(job: Declaration) -> ConfigurationError:
    return ConfigurationError(f"{job.name} is the name of several functions; give each its own name=.")


def name_queues(queues: Iterable[str]) -> None:
    """Make known the queues that a framework's own settings name."""
    runtime[Registry].frameworks_queues.update(queues)
    runtime[Registry].named_queues = None


def known_queues() -> list[str]:
    """List the queues that the application and its libraries name."""
    load_libraries()
    return sorted(_named_queues(settings()))


def is_known(queue: str) -> bool:
    """Whether the application names the queue, or a glob for it."""
    current = settings()
    return queue in _named_queues(current) or any(fnmatchcase(queue, pattern) for pattern in current.queues)


def is_named_by_the_host(queue: str, job: str) -> bool:
    """Whether the application's own settings name the queue, as against a job's declaration."""
    return queue in runtime[Registry].frameworks_queues or settings().names_queue(queue, job)


def unknown_queue(queue: str, *, computed: bool = False) -> InvalidOption:
    """Make the error for an unknown queue. It does not show a computed name, since that comes from the arguments."""
    named = _named_queues(settings())
    shown = "its computed queue" if computed else f"the queue {queue!r}"
    return InvalidOption(
        f"{shown} is unknown.{suggestion(queue, named)} Known queues: {', '.join(sorted(named))}. "
        "Name a new one, or a glob for it, in configure(queues=[...])."
    )


def _named_queues(current: Settings) -> frozenset[str]:
    known = runtime[Registry]
    cached = known.named_queues
    if cached and cached[0] is current:
        return cached[1]
    every = [options for job in jobs() for options in (job.declared, job.options)]
    every += [Options(**changes) for changes in current.overrides.values()]
    listed = [queue for queue in current.queues if not is_glob(queue)] + list(known.frameworks_queues)
    listed += [queue for tasks in bridges() for queue in tasks.queues()]
    named = frozenset([DEFAULT_QUEUE, *listed, *(queue for options in every for queue in options.named_queues())])
    known.named_queues = current, named
    return named


def idle_overrides() -> list[str]:
    """Give a sentence for each override that changes no loaded job."""
    return [
        f"The override {pattern!r} matches no job that is loaded."
        for pattern in settings().overrides
        if not any(fnmatchcase(job.name, pattern) for job in jobs())
    ]


def compute(function: Any, job: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """Call an option's function with the job's arguments, the same however the caller spelt them."""
    bound = job.codec.bind(args, kwargs)
    bound.apply_defaults()
    injected = job.codec.signature.parameters.keys() - bound.signature.parameters.keys()
    if injected and inspect.isfunction(function):
        # A decorator injects these for the job alone. A function that starts with one would get the others shifted.
        first = next(iter(function.__code__.co_varnames), None)
        if first in injected:
            raise InvalidOption(f"a function for queue, priority or key gets the call's arguments, without {first}.")
    if checks.accepts(function, *bound.args, **bound.kwargs):
        return function(*bound.args, **bound.kwargs)
    if checks.accepts(function, *args, **kwargs):  # it takes only what was passed
        return function(*args, **kwargs)
    raise InvalidOption(
        f"a function for queue, priority or key has to take the job's arguments, {job.codec.signature}."
    )
