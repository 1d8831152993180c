"""The dashboard on a server of its own, where a token stands in for a login."""

import hmac
import ipaddress
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from wsgiref.types import StartResponse, WSGIEnvironment

from flask import Flask, Response, request
from werkzeug import Request

from unijob._adapter.base import Adapter
from unijob._dashboard.app import create
from unijob._dashboard.guard import Policy
from unijob.errors import ConfigurationError

_REFUSAL = (
    "Open the address that `unijob dashboard` has printed, with its ?token=. "
    "To reach it by a host name, start it with --allow-host NAME."
)
_PREFIX = re.compile(r"(/[A-Za-z0-9_~-][A-Za-z0-9_.~-]*)*")


def with_token(
    token: str,
    host: str,
    names: Collection[str],
    adapters: Callable[[], Mapping[str, Adapter]],
    prefix: str = "",
    **options: bool,
) -> Flask:
    """Make the application. `host` is where it listens, and `names` are the others under which it may be asked for."""
    allowed = {name.lower() for name in ("localhost", host, *names)}
    is_public = not _is_loopback(host)

    def is_ours(given: str) -> bool:
        """Any other name may be one that a stranger's site has pointed at this address."""
        name = _without_port(given)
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
            is_secure = request.is_secure or request.headers.get("X-Forwarded-Proto") == "https"
            path = request.script_root or "/"  # other sites behind the same proxy must not get the token
            response.set_cookie(_cookie(request), token, path=path, httponly=True, samesite="Lax", secure=is_secure)
        return response

    _serve_under(app, prefix)
    return app


def _serve_under(app: Flask, given: str) -> None:
    """Put a proxy's path before every link: the given one, or else the one that the proxy names in a header."""
    given = f"/{given.strip('/')}".rstrip("/")
    if not _PREFIX.fullmatch(given):
        raise ConfigurationError("--path-prefix takes a path of letters, digits, _, - and dots, such as /ops/jobs.")
    inner, routes = app.wsgi_app, app.url_map.bind("")

    def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        prefix = given or environ.get("HTTP_X_FORWARDED_PREFIX", "").rstrip("/")
        if prefix and _PREFIX.fullmatch(prefix):
            environ["SCRIPT_NAME"] = prefix
            # Some proxies take the prefix off, and under /jobs the page /jobs/ready looks as if it were still on.
            rest = environ["PATH_INFO"].removeprefix(prefix) or "/"
            if rest.startswith("/") and routes.test(rest, environ["REQUEST_METHOD"]):
                environ["PATH_INFO"] = rest
        return inner(environ, start_response)

    app.wsgi_app = application  # type: ignore[method-assign]


def _without_port(host: str) -> str:
    if host.startswith("["):  # an IPv6 address
        return host[1:].rpartition("]")[0]
    return host.partition(":")[0]


def _cookie(asked: Request) -> str:
    """Name the cookie after the port, since a browser shares cookies between the ports of a host."""
    return f"unijob_token_{asked.environ['SERVER_PORT']}"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return name == "localhost" or (address is not None and address.is_loopback)
