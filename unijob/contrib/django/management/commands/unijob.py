"""`manage.py unijob`: the `unijob` command, with the project loaded."""

import argparse
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError

from unijob._cli.main import main
from unijob._runtime import runtime
from unijob._worker.app import Framework


class Command(BaseCommand):
    help = "Run and inspect background jobs. `manage.py unijob -- --help` lists the commands."
    requires_system_checks = ()  # `unijob check` reports the same, and a failed check must not hide the failed set

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *args: str, **options: Any) -> None:
        runtime[Framework].modules = ("unijob.contrib.django.setup",)  # for each job process
        runtime[Framework].command = "python manage.py unijob"
        try:
            main.main([each for each in args if each != "--"], "manage.py unijob", standalone_mode=False)
        except click.ClickException as error:
            raise CommandError(error.format_message(), returncode=error.exit_code) from None
        except click.Abort:
            raise CommandError("Aborted.") from None
