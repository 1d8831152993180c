"""Loading the user's application, the same way in the worker and in each of its job processes."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from unijob._adapter.base import Adapter
from unijob._config.registry import load_for_workers
from unijob._config.settings import override_backend, settings
from unijob._job.options import DEFAULT_BACKEND
from unijob._runtime import runtime
from unijob.errors import ConfigurationError


class Framework:
    """What a web framework's integration, such as Django's, tells the commands."""

    modules: tuple[str, ...] = ()
    """The modules that the framework's own command needs in every process."""
    command = "unijob"

    def __init__(self) -> None:
        self.worker_commands: dict[Adapter, Callable[[str], str]] = {}
        """For each adapter, a function that turns the stock worker's command into the framework's."""


def stock_command(adapter: Adapter, queues: Sequence[str]) -> str | None:
    """The command that starts a host's own worker, or None where `unijob worker` runs the jobs."""
    command = adapter.worker_command(queues)
    for_the_framework = runtime[Framework].worker_commands.get(adapter)
    if command and for_the_framework:
        return for_the_framework(command)
    return command


@dataclass(frozen=True)
class App:
    """The user's application, as a command's -A, --url and --backend name it."""

    modules: tuple[str, ...]
    url: str | None = field(repr=False)
    backend: str | None = None
    """The name that `--backend` gave."""
    directory: str = field(default_factory=os.getcwd)
    """Where the command was started. The application may move on from there as it loads."""

    def load(self) -> None:
        override_backend(self.url)
        if str(Path.cwd()) not in sys.path:
            sys.path.insert(0, str(Path.cwd()))
        for module in self.modules:
            _import(module)
        load_for_workers()

    @property
    def adapter(self) -> Adapter:
        """The backend that a command works on."""
        if self.backend in (None, DEFAULT_BACKEND) and settings().chosen is None:
            raise ConfigurationError(
                "No backend is configured. Give --url, set UNIJOB_URL, or load with -A a module that calls "
                "unijob.configure(...). The simplest URL is huey+sqlite:///jobs.db"
            )
        return settings().named(self.backend or DEFAULT_BACKEND)

    @staticmethod
    def name_or_url(given: str) -> Adapter:
        if "://" in given:
            return settings().open(given)
        return App(modules=(), url=None, backend=given.strip()).adapter

    @property
    def adapters(self) -> dict[str, Adapter]:
        """The backends that a report covers, by name."""
        if self.backend or not settings().backends:
            return {self.backend or DEFAULT_BACKEND: self.adapter}
        return {name: settings().named(name) for name in settings().names}


def modules_in_environment() -> tuple[str, ...]:
    return tuple(os.environ.get("UNIJOB_APP", "").replace(",", " ").split())


def load_application(kind: type[Adapter] = Adapter) -> Adapter | None:
    """Import the modules in UNIJOB_APP, for a stock worker that loads none. Returns the configured one of `kind`."""
    for module in modules_in_environment():
        _import(module)
    for name in settings().names:
        adapter = settings().named(name)
        if isinstance(adapter, kind):
            return adapter
    return None


def _import(given: str) -> None:
    # A shell completes file names, so jobs.py and shop/jobs.py stand for their modules.
    path = Path(given)
    if path.suffix == ".py" and path.is_file():
        path = path.with_suffix("")
    name = ".".join(path.parts)
    if not name or path.is_absolute() or name.startswith(".") or ":" in name:
        raise ConfigurationError(f"-A takes a module below the current directory, such as shop.jobs, not {given!r}.")
    try:
        import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports failed
        raise ConfigurationError(
            f"There is no module {name!r} in {Path.cwd()} or among the installed packages; check -A or UNIJOB_APP."
        ) from None


def set_up_logging(verbose: bool) -> None:
    """Log to standard error, unless the application has made its own arrangements."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for name, logger in logging.root.manager.loggerDict.items():
        # dictConfig disables every logger that exists and that it does not name.
        if isinstance(logger, logging.Logger) and name.partition(".")[0] == "unijob":
            logger.disabled = False
    if verbose:
        logging.getLogger("unijob").setLevel(logging.DEBUG)
