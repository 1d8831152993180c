"""`unijob worker`."""

import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import click

from unijob._adapter.protocols import Consuming, Inspecting, busy, implements, require
from unijob._cli.common import split, with_app
from unijob._config import registry
from unijob._job import checks
from unijob._middleware import Role, Serving, start_in_worker
from unijob._worker.app import App, set_up_logging, stock_command
from unijob._worker.green import unpatched
from unijob._worker.health import Health
from unijob._worker.messages import Start
from unijob._worker.reload import is_watched, run_and_watch
from unijob.errors import ConfigurationError, needs_extra

log = logging.getLogger("unijob")

_GRACE = 25.0
_LONGEST_GRACE = 1e6

_POWERS = {"k": 1, "m": 2, "g": 3}


def _size(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    found = re.fullmatch(r"(?P<number>\d+\.?\d*) ?(?P<unit>[kmg])(?P<binary>i?)b?", text.strip().lower())
    if not found or float(found["number"]) == 0:
        raise click.BadParameter("Give a size with its unit, such as 500MB, 512Mi or 1.5GB.")
    base = 1024 if found["binary"] else 1000
    return int(float(found["number"]) * base ** _POWERS[found["unit"]])


def _address(context: click.Context, option: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    host, colon, port = text.strip().removeprefix("http://").rstrip("/").rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise click.BadParameter("Give HOST:PORT, such as 127.0.0.1:8000, or 0.0.0.0:8000 for other machines.")
    if not colon:  # a port alone is for this machine only
        host = "127.0.0.1"
    return host.strip("[]"), int(port)


def _default_grace() -> float:
    """A bridged task gets as long as its host's worker gave it."""
    graces = [tasks.bridge.grace for tasks in registry.bridges()]
    return max([_GRACE, *(_LONGEST_GRACE if grace is None else grace for grace in graces)])


def _hosts_defaults() -> dict[str, int]:
    """A flag that is left out is as the settings of a bridged host give it."""
    defaults: dict[str, int] = {}
    for tasks in registry.bridges():
        defaults |= tasks.bridge.worker_defaults()
    return defaults


def _reloading(command: Callable[..., None]) -> Callable[..., None]:
    """The process that watches loads no application, so it outlasts one that is broken."""

    @click.option("--reload", is_flag=True, help="Start again when a Python file changes.")
    @wraps(command)
    def start(reload: bool, **options: Any) -> None:
        if reload and options["burst"]:
            raise click.UsageError("--burst exits, and --reload keeps running. Give one of them.")
        if reload and not is_watched():
            run_and_watch(options["grace"] or _GRACE)
        else:
            command(**options)

    return start


@click.command()
@click.option("-q", "--queue", "given", multiple=True, metavar="QUEUE", help="Serve only this queue; repeatable.")
@click.option("-c", "--concurrency", type=click.IntRange(min=1), metavar="N", help="Start N job processes (1).")
@click.option(
    "-t", "--threads", type=click.IntRange(1, 1000), default=1, metavar="N", help="Run N jobs at once in each."
)
@click.option("--burst", is_flag=True, help="Exit when nothing is due or running.")
@click.option(
    "--grace",
    type=click.FloatRange(0, _LONGEST_GRACE),
    metavar="SECONDS",
    help="How long a stop waits (25, or as a bridged host did).",
)
@click.option("--max-jobs", type=click.IntRange(min=1), metavar="N", help="Replace a job process after N jobs.")
@click.option("--max-memory", callback=_size, metavar="SIZE", help="Replace one that has grown past SIZE, as in 500MB.")
@click.option("--http", callback=_address, metavar="HOST:PORT", help="Serve /live, /ready and /metrics.")
@click.option("-v", "--verbose", is_flag=True, help="Log every job, not only those that fail.")
@_reloading
@partial(with_app, loading=unpatched)
def worker(
    app: App,
    given: Sequence[str],
    concurrency: int | None,
    threads: int,
    burst: bool,
    http: tuple[str, int] | None,
    verbose: bool,
    **retirement: Any,
) -> None:
    """Run the jobs of a backend that is configured by a URL."""
    if os.name != "posix":
        raise ConfigurationError("Workers run on Linux and macOS. On Windows, use WSL, or thread:// for development.")
    # These need modules that Windows lacks.
    from unijob._worker.serve import serve
    from unijob._worker.supervisor import Retirement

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
    if implements(adapter, Inspecting) or burst:
        busy(adapter, queues)  # a wrong address or password ends here, with one message
    if retirement["grace"] is None:
        retirement["grace"] = _default_grace()
    defaults = _hosts_defaults()
    concurrency = concurrency or defaults.get("concurrency", 1)
    for limit in ("max_jobs", "max_memory"):
        retirement[limit] = retirement[limit] or defaults.get(limit)
    slots, health = concurrency * threads, Health()
    with ExitStack() as running:
        folder = None
        if http:
            with needs_extra("--http", "metrics"):
                from unijob._worker.application_metrics import metrics_folder
                from unijob._worker.http_server import serving_http
            folder = running.enter_context(metrics_folder())
            running.enter_context(serving_http(http, adapter, queues, slots, health, folder))
        running.enter_context(start_in_worker(Role(adapter, Serving(queues, slots), once=burst)))
        start = Start(app, sys.path, verbose, threads, folder)
        serve(start, queues, concurrency, Retirement(**retirement), health, burst=burst)
