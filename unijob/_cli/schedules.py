"""`unijob scheduler` and `unijob schedules`."""

import logging
import signal
import threading

import click

from unijob._admin import schedules as admin
from unijob._admin.live import unattended_schedules
from unijob._cli.common import json_option, print_json, print_table, with_app
from unijob._enqueue.outbox import outboxes
from unijob._features.schedules.declaring import declared
from unijob._features.schedules.scheduler import last_tick
from unijob._middleware import Role, start_in_worker
from unijob._worker.app import App, set_up_logging
from unijob.errors import ConfigurationError

log = logging.getLogger("unijob")


@click.command()
@click.option("-v", "--verbose", is_flag=True, help="Log every job that is enqueued.")
@with_app
def scheduler(app: App, verbose: bool) -> None:
    """Run the schedules and relay the outbox, beside stock workers. `unijob worker` does so by itself."""
    if not (declared() or outboxes()):
        raise ConfigurationError("No schedules are loaded. Name the module that declares them with -A or UNIJOB_APP.")
    backend = app.adapter.name
    set_up_logging(verbose)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):  # from a thread, since the event's lock may be held just then
        signal.signal(number, lambda number, frame: threading.Thread(target=stop.set).start())
    for each in declared().values():
        last_tick(each)  # a wrong address or password ends here, with one message
    with start_in_worker(Role()):
        log.info("Scheduler ready on %s; schedules: %d.", backend, len(declared()))
        stop.wait()


@click.command()
@json_option
@with_app
def schedules(app: App, as_json: bool) -> None:
    """List each schedule's next and last run."""
    found = admin.schedules()
    if as_json:
        print_json([each._asdict() for each in found])
    elif found:
        rows = (
            [each.name, each.job, each.when, each.next.isoformat(), each.last.isoformat() if each.last else "never"]
            for each in found
        )
        print_table(["Name", "Job", "When", "Next", "Last"], rows)
        for problem in unattended_schedules():
            click.echo(problem, err=True)
    else:
        click.echo("No schedules are loaded. Name the module that declares them with -A or UNIJOB_APP.")
