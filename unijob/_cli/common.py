"""What the commands share: finding the application and its backend, and printing."""

import functools
import gc
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import datetime
from typing import Any

import click

from unijob._config.settings import settings
from unijob._hooks.events import printable
from unijob._runtime import runtime
from unijob._worker.app import App, Framework, modules_in_environment
from unijob.errors import ConfigurationError

_WRAPPED_ROWS = 1000  # rich needs kilobytes for each

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def split(values: Iterable[str]) -> tuple[str, ...]:
    """A repeatable option's values, each of which may list several with commas or spaces."""
    return tuple(dict.fromkeys(word for value in values for word in value.replace(",", " ").split()))


def with_app(command: Callable[..., None], loading: Callable[[], Any] = nullcontext) -> Callable[..., None]:
    """Give a command -A, --url and --backend, and pass it the loaded application."""

    @click.option("-A", "--app", "modules", multiple=True, metavar="MODULE", help="Load this module (or UNIJOB_APP).")
    @click.option("--url", metavar="URL", help="The default backend, whatever configure() or UNIJOB_URL says.")
    @click.option("--backend", metavar="NAME", help="Work on this one of configure(backends=...).")
    @functools.wraps(command)
    def load(modules: Sequence[str], url: str | None, backend: str | None, **options: Any) -> None:
        app = App((*runtime[Framework].modules, *(split(modules) or modules_in_environment())), url, backend)
        with loading():
            app.load()
        gc.freeze()  # so that no collection goes through all that the application has imported
        if backend is not None:
            settings().require_backend(backend)
        command(app, **options)

    return load


@contextmanager
def require_a_shared_store(app: App) -> Iterator[None]:
    """Around a command that tells workers something through the store."""
    adapter = next(iter(app.adapters.values()))
    if adapter.in_process and not settings().backends:
        raise ConfigurationError(f"The jobs of {adapter.name} live in their own process, which a command cannot reach.")
    yield
    if not app.modules:
        click.echo(
            "If the application has a queue_prefix or a store=, give -A, or its workers will not hear.", err=True
        )


def print_json(value: object) -> None:
    json.dump(value, sys.stdout, indent=2, default=datetime.isoformat)
    click.echo()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, whole: int = 1) -> None:
    """Print cells as plain text. The first `whole` columns are never wrapped, so that they can be copied."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console, cells = Console(), [[printable(cell) for cell in row] for row in rows]
    if not console.is_terminal or len(cells) > _WRAPPED_ROWS:  # one line a row, for grep
        widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
        for line in (headings, *cells):
            print("  ".join(map(str.ljust, line, widths)).rstrip())
        return
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, no_wrap=index < whole, overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    console.print(table)


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[], None]]:
    """A progress bar on standard error. The function that it gives marks one step as done."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.advance(task)
