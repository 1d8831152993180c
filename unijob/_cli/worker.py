"""`unijob worker`."""

import logging
import os
from collections.abc import Sequence
from functools import partial

import click

from unijob._adapter.protocols import Consuming, busy, require
from unijob._cli.common import split, with_app
from unijob._config import registry
from unijob._job import checks
from unijob._middleware import start_in_worker
from unijob._worker.app import App, set_up_logging, stock_command
from unijob._worker.green import unpatched
from unijob.errors import ConfigurationError

log = logging.getLogger("unijob")


@click.command()
@click.option("-q", "--queue", "given", multiple=True, metavar="QUEUE", help="Serve only this queue; repeatable.")
@click.option("-c", "--concurrency", type=click.IntRange(min=1), default=1, metavar="N", help="Run N jobs at once.")
@click.option("--burst", is_flag=True, help="Exit when nothing is due or running.")
@click.option(
    "--grace", type=click.FloatRange(min=0), default=25, metavar="SECONDS", help="How long a stop waits (25)."
)
@click.option("-v", "--verbose", is_flag=True, help="Log every job, not only those that fail.")
@partial(with_app, loading=unpatched)
def worker(app: App, given: Sequence[str], concurrency: int, burst: bool, grace: float, verbose: bool) -> None:
    """Run jobs, on the backend's own worker."""
    if os.name != "posix":
        raise ConfigurationError("Workers run on Linux and macOS. On Windows, use WSL, or thread:// for development.")
    from unijob._worker.serve import serve

    if given and not split(given):
        raise ConfigurationError("-q names no queue. Leave it out to serve every queue.")
    adapter = app.adapter
    if command := stock_command(adapter, split(given) or registry.known_queues()):
        raise ConfigurationError(f"{adapter.name} runs its jobs on the host's own worker. Start that: {command}")
    require(adapter, Consuming)
    if not app.modules:
        registry.require_jobs()
    queues = split(given) or registry.known_queues()
    for queue in queues:
        if not registry.is_known(checks.queue(queue)):
            raise registry.unknown_queue(queue)
    set_up_logging(verbose)
    for idle in registry.idle_overrides():
        log.warning("%s", idle)
    if adapter.has("counts") or burst:
        busy(adapter, queues)  # a wrong address or password ends here, with one message
    with start_in_worker(once=burst):
        serve(app, adapter, queues, concurrency, burst=burst, grace=grace, verbose=verbose)
