"""`unijob pause` and `unijob resume`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

import click

from unijob._admin import pause as admin
from unijob._admin.status import every_queue
from unijob._cli.common import require_a_shared_store, split, with_app
from unijob._config import registry
from unijob._worker.app import App
from unijob.errors import BrokerError, suggestion

_queues_argument = click.argument("queues", nargs=-1, required=True, metavar="QUEUE...")


@click.command()
@_queues_argument
@with_app
def pause(app: App, queues: Sequence[str]) -> None:
    """Start no more jobs from these queues. Each is a name or a glob."""
    _change(admin.pause, "Paused", app, split(queues))
    caveats = [admin.caveat(app.adapters.values(), queue) for queue in split(queues)]
    for caveat in dict.fromkeys(filter(None, caveats)):
        click.echo(caveat, err=True)


@click.command()
@_queues_argument
@with_app
def resume(app: App, queues: Sequence[str]) -> None:
    """Let the jobs of paused queues start again."""
    _change(admin.resume, "Resumed", app, split(queues))


def _change(change: Callable[..., None], verb: str, app: App, queues: Sequence[str]) -> None:
    if app.backend:
        raise click.UsageError("A pause holds on every backend, so leave --backend out.")
    with require_a_shared_store(app):
        change(*queues)
    known = set(registry.known_queues())
    for adapter in app.adapters.values():
        with suppress(BrokerError):
            known.update(every_queue(adapter))
    for queue in queues:
        if any(fnmatchcase(each, queue) for each in known):
            click.echo(f"{verb} {queue}.")
        else:
            click.echo(f"{verb} {queue}. No queue has that name yet.{suggestion(queue, known)}")
