"""The one check that stands before every route, and the headers on every answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from flask import Response, abort, g, request

from unijob._adapter.base import Adapter
from unijob._worker.app import App

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Policy:
    """Who may do what, and on which backends."""

    authorize: Callable[[Any], object]
    read_only: bool = False
    show_arguments: bool = False
    refusal: str = "You may not see this dashboard."
    adapters: Callable[[], Mapping[str, Adapter]] = lambda: App((), None).adapters
    has_application: bool = True
    """It is False for a command without -A, which knows neither the queue_prefix nor the store."""

    def check(self) -> None:
        access = self.authorize(request.environ)
        if access is not True and access != "read":
            abort(Response(f"{self.refusal}\n", 403, mimetype="text/plain"))
        g.policy, g.may_change = self, access is True and not self.read_only
        if request.method in ("GET", "HEAD"):
            return
        if not g.may_change:
            abort(403, "This dashboard is read-only for you.")
        if not _is_same_origin():
            abort(403, "A change has to come from the dashboard's own pages.")


def _is_same_origin() -> bool:
    # This header also holds behind a proxy that rewrites `Host`, but browsers send it only to secure origins.
    site = request.headers.get("Sec-Fetch-Site")
    if site:
        return site == "same-origin"
    try:
        origin = urlsplit(request.headers.get("Origin", ""))
    except ValueError:
        return False
    return bool(origin.netloc) and origin.netloc == request.host and origin.scheme in ("https", request.scheme)


def add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    return response
