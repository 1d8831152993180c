"""The dashboard, to mount in a site of your own. It needs the `dashboard` extra."""

import inspect
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, Literal
from wsgiref.types import WSGIApplication, WSGIEnvironment

from unijob.errors import ConfigurationError, needs_extra

Access = bool | Literal["read"]
"""True lets a visitor change things, and "read" lets them only look. Anything else refuses them."""

Scope = MutableMapping[str, Any]

__all__ = ["Access", "asgi", "wsgi"]


def wsgi(
    *, authorize: Callable[[WSGIEnvironment], Access], read_only: bool = False, show_arguments: bool = False
) -> WSGIApplication:
    """The dashboard as a WSGI application. `authorize` is given the `environ` of every request.

        app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {"/jobs": unijob.dashboard.wsgi(authorize=is_admin)})

    With `read_only`, nobody can change anything. Jobs' arguments and values are shown only with `show_arguments`.
    """
    _require_a_function(authorize)
    if inspect.iscoroutinefunction(authorize):
        raise ConfigurationError("A WSGI application cannot await authorize; give a plain function, or use asgi(...).")
    with needs_extra("The dashboard", "dashboard"):
        from unijob._dashboard.app import create
        from unijob._dashboard.guard import Policy
    return create(Policy(authorize, read_only=read_only, show_arguments=show_arguments))


def asgi(
    *, authorize: Callable[[Scope], Access | Awaitable[Access]], read_only: bool = False, show_arguments: bool = False
) -> Callable[[Scope, Any, Any], Awaitable[None]]:
    """The same as an ASGI application. `authorize` is given the `scope` of every request, and may be async.

    app.mount("/jobs", unijob.dashboard.asgi(authorize=is_admin))
    """
    _require_a_function(authorize)
    with needs_extra("The dashboard", "dashboard"):
        from a2wsgi import WSGIMiddleware

    def decided(environ: WSGIEnvironment) -> Any:
        return environ["asgi.scope"]["unijob.access"]

    inner: Any = wsgi(authorize=decided, read_only=read_only, show_arguments=show_arguments)
    bridge: Any = WSGIMiddleware(inner)

    async def application(scope: Scope, receive: Any, send: Any) -> None:
        access = authorize(scope) if scope["type"] == "http" else False
        if inspect.isawaitable(access):
            access = await access
        await bridge({**scope, "unijob.access": access}, receive, send)

    return application


def _require_a_function(authorize: object) -> None:
    if not callable(authorize):
        raise ConfigurationError('authorize is a function of the request that returns True, "read" or False.')
