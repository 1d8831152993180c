"""Loading the user's application, the same way in the worker and in each of its job processes."""

import logging
import os
import sys
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from unijob._config.registry import load_libraries
from unijob._config.settings import impose, settings
from unijob._seam.base import Adapter
from unijob.errors import ConfigurationError

always_loaded: list[str] = []
"""Modules that a framework's own command needs in every process."""


@dataclass(frozen=True)
class App:
    modules: tuple[str, ...]
    url: str | None = field(repr=False)
    directory: str = field(default_factory=os.getcwd)
    """Where the command was started. The application may move on from there as it loads."""

    def load(self) -> None:
        impose(self.url)
        if str(Path.cwd()) not in sys.path:
            sys.path.insert(0, str(Path.cwd()))
        for module in self.modules:
            _import(module)
        load_libraries()


def modules_in_environment() -> tuple[str, ...]:
    return tuple(os.environ.get("UNIJOB_APP", "").replace(",", " ").split())


def load_application() -> Adapter | None:
    """Import the modules in UNIJOB_APP, for a stock worker that loads none. Returns the configured adapter."""
    for module in modules_in_environment():
        _import(module)
    return None if settings().chosen is None else settings().adapter


def _import(given: str) -> None:
    # A shell completes file names, so jobs.py and shop/jobs.py stand for their modules.
    path = Path(given)
    name = ".".join(path.with_suffix("").parts) if path.suffix == ".py" and path.is_file() else ".".join(path.parts)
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
    if verbose:
        logging.getLogger("unijob").setLevel(logging.DEBUG)
