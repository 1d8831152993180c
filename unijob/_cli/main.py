"""The `unijob` command."""

import traceback
from typing import Any

import click

from unijob._cli.cancel import cancel
from unijob._cli.check import check
from unijob._cli.dashboard import dashboard
from unijob._cli.failed import failed
from unijob._cli.jobs import jobs, workers
from unijob._cli.matrix import matrix, probe
from unijob._cli.migrate import migrate
from unijob._cli.pause import pause, resume
from unijob._cli.schedules import scheduler, schedules
from unijob._cli.status import status
from unijob._cli.translate import translate
from unijob._cli.worker import worker
from unijob.errors import UnijobError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UnijobError as error:
            # When the mistake is in a module that -A loaded, the line is all that the traceback would add.
            modules = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
            where = f" ({modules[-1].filename}, line {modules[-1].lineno})" if modules else ""
            raise click.ClickException(f"{error}{where}") from error


@click.group(
    cls=_Commands,
    commands=[
        *(worker, scheduler, status, jobs, workers, schedules, dashboard),
        *(failed, cancel, pause, resume, check, translate, migrate, matrix, probe),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="unijob")
def main() -> None:
    """Run and inspect background jobs on Celery, RQ, Dramatiq or Huey."""
