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
@click.option("--path-prefix", "prefix", default="", metavar="PATH", help="The path under which a proxy serves it.")
@click.option("--read-only", is_flag=True, help="Let nobody change anything.")
@click.option("--show-arguments", is_flag=True, help="Show jobs' arguments, and the values that they return.")
@with_app
def dashboard(app: App, host: str, port: int, names: Sequence[str], prefix: str, **options: bool) -> None:
    """Serve the web dashboard. UNIJOB_DASHBOARD_TOKEN fixes its token."""
    with needs_extra("The dashboard", "dashboard"):
        import waitress

        from unijob._dashboard.standalone import with_token
    adapters = app.adapters
    token = os.environ.get("UNIJOB_DASHBOARD_TOKEN", "").strip() or secrets.token_urlsafe(24)
    site = with_token(token, host, split(names), lambda: adapters, prefix, has_application=bool(app.modules), **options)
    listening = _listen(host, port)
    set_up_logging(verbose=False)
    logging.getLogger("waitress").setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    address = f"http://{_in_an_address(host)}:{listening.getsockname()[1]}"
    path = f"/{prefix.strip('/')}".rstrip("/")
    click.echo(f"The dashboard is at {address}{path}/?{urlencode({'token': token})}")
    # A proxy's headers decide nothing but the links and whether the cookie is only for TLS, so anyone may send them.
    waitress.serve(site, sockets=[listening], threads=8, clear_untrusted_proxy_headers=False)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigurationError(
            f"The dashboard cannot listen on {host}:{port} ({error}). Give another --port."
        ) from None


def _in_an_address(host: str) -> str:
    """Write the host as a browser on this machine can ask for it."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]" if ":" in host else host
