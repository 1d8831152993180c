"""The dashboard on a server of its own, where a token stands in for a login."""

import hmac
import ipaddress
from collections.abc import Callable, Collection, Mapping
from wsgiref.types import WSGIEnvironment

from flask import Flask, Response, request
from werkzeug import Request

from unijob._adapter.base import Adapter
from unijob._dashboard.app import create
from unijob._dashboard.guard import Policy

_REFUSAL = (
    "Open the address that `unijob dashboard` has printed, with its ?token=. "
    "To reach it by a host name, start it with --allow-host NAME."
)


def with_token(
    token: str, host: str, names: Collection[str], adapters: Callable[[], Mapping[str, Adapter]], **options: bool
) -> Flask:
    """`host` is where it listens, and `names` are the others under which it may be asked for."""
    allowed, is_public = {name.lower() for name in ("localhost", host, *names)}, not _is_loopback(host)

    def is_ours(given: str) -> bool:
        """Any other name may be one that a stranger's site has pointed at this address."""
        name = given.rpartition("]")[0][1:] if given.startswith("[") else given.partition(":")[0]
        return name.lower() in allowed or _is_loopback(name) or (is_public and _address(name) is not None)

    def is_token(given: str | None) -> bool:
        return hmac.compare_digest((given or "").encode(errors="replace"), token.encode())

    def authorize(environ: WSGIEnvironment) -> bool:
        asked = Request(environ, populate_request=False)
        bearer = asked.headers.get("Authorization", "").partition(" ")[2].strip()
        given = [asked.args.get("token"), bearer, asked.cookies.get(_cookie(asked))]
        return is_ours(environ.get("HTTP_HOST", "")) and any(map(is_token, given))

    app = create(Policy(authorize, refusal=_REFUSAL, adapters=adapters, **options))

    @app.after_request
    def remember_the_token(response: Response) -> Response:
        if is_token(request.args.get("token")) and response.status_code != 403:
            response.set_cookie(_cookie(request), token, httponly=True, samesite="Lax", secure=request.is_secure)
        return response

    return app


def _cookie(asked: Request) -> str:
    """A browser shares cookies between the ports of a host."""
    return f"unijob_token_{asked.environ['SERVER_PORT']}"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)
