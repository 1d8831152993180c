"""`unijob worker --reload`. The whole worker starts anew, since its main process holds the jobs' options too."""

import logging
import os
import shlex
import sys

import click

from unijob.errors import needs_extra

_WATCHED = "UNIJOB_RELOADING"


def is_watched() -> bool:
    return _WATCHED in os.environ


def run_and_watch(grace: float) -> None:
    """Run this very command until a signal comes, and restart it when a Python file below this folder changes."""
    with needs_extra("--reload", "reload"):
        import watchfiles

    os.environ[_WATCHED] = "1"
    logging.getLogger("watchfiles").setLevel(logging.ERROR)  # it warns of every Ctrl-C
    watchfiles.run_process(
        os.getcwd(),
        target=shlex.join([sys.executable, *sys.orig_argv[1:]]),
        target_type="command",
        watch_filter=watchfiles.PythonFilter(),
        callback=lambda changes: click.echo("The source has changed, so the worker starts again.", err=True),
        sigint_timeout=int(grace) + 10,
        ignore_permission_denied=True,
    )
