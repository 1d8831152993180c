"""`unijob dashboard`."""

import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Sequence
from urllib.parse import urlencode

import click

from unijob._cli.common import split, with_app
from unijob._worker.app import App, set_up_logging
from unijob.errors import ConfigurationError, needs_extra


@click.command()
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Listen on this address (127.0.0.1).")
@click.option("--port", type=click.IntRange(0, 65535), default=8787, metavar="N", help="Listen on this port (8787).")
@click.option("--allow-host", "names", multiple=True, metavar="NAME", help="Also answer under this name; repeatable.")
@click.option("--read-only", is_flag=True, help="Let nobody change anything.")
@click.option("--show-arguments", is_flag=True, help="Show jobs' arguments, and the values of their steps.")
@with_app
def dashboard(app: App, host: str, port: int, names: Sequence[str], **options: bool) -> None:
    """Serve the web dashboard. UNIJOB_DASHBOARD_TOKEN fixes its token."""
    with needs_extra("The dashboard", "dashboard"):
        import waitress

        from unijob._dashboard.standalone import with_token
    adapters, token = app.adapters, os.environ.get("UNIJOB_DASHBOARD_TOKEN", "").strip() or secrets.token_urlsafe(24)
    try:
        listening = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigurationError(
            f"The dashboard cannot listen on {host}:{port} ({error}). Give another --port."
        ) from None
    shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    set_up_logging(verbose=False)
    logging.getLogger("waitress").setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    click.echo(f"The dashboard is at http://{shown}:{listening.getsockname()[1]}/?{urlencode({'token': token})}")
    waitress.serve(with_token(token, host, split(names), lambda: adapters, **options), sockets=[listening], threads=8)
