"""`unijob translate`."""

import click

from unijob._admin import translate as admin
from unijob._cli.common import with_app
from unijob._worker.app import App


@click.command()
@with_app
def translate(app: App) -> None:
    """Print a module with a job for each task of the attached Celery, Dramatiq or Huey, and its schedules."""
    modules = [module.removesuffix(".py").replace("/", ".") for module in app.modules]
    click.echo(admin.translate(app.adapter, modules), nl=False)
