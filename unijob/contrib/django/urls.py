"""The dashboard in a Django site: `path("jobs/", include("unijob.contrib.django.urls"))`.

It is for active staff. The permission `unijob.view_dashboard` lets them look, and `unijob.change_dashboard` act too.
"""

from functools import cache
from io import BytesIO
from typing import Any
from wsgiref.types import WSGIApplication

from django.conf import settings
from django.contrib.auth.views import redirect_to_login
from django.db import connections, transaction
from django.http import HttpResponse
from django.urls import NoReverseMatch, re_path, reverse
from django.views.decorators.csrf import csrf_exempt

from unijob import dashboard


def _authorize(environ: dict[str, Any]) -> dashboard.Access:
    user = environ["unijob.user"]
    if not (user.is_active and user.is_staff):
        return False
    if user.has_perm("unijob.change_dashboard"):
        return True
    return "read" if user.has_perm("unijob.view_dashboard") else False


def _refusal(request: Any) -> str | None:
    """Say what this user lacks for the request."""
    user = request.user
    if not user.is_authenticated:
        return "Your session has ended. Reload the dashboard, and log in again."
    if not (user.is_active and user.is_staff):
        return "This dashboard is for active staff who have the permission unijob.view_dashboard."
    access = _authorize({"unijob.user": user})
    if not access:
        return "You need the permission unijob.view_dashboard to see this dashboard, or unijob.change_dashboard to act."
    if access == "read" and request.method not in ("GET", "HEAD"):
        return "You need the permission unijob.change_dashboard to change anything."
    return None


@cache
def _application() -> WSGIApplication:
    options = {name.lower(): value for name, value in getattr(settings, "UNIJOB_DASHBOARD", {}).items()}
    return dashboard.wsgi(authorize=_authorize, **options)


def _view(request: Any, path: str) -> Any:
    from werkzeug.test import run_wsgi_app

    if not request.user.is_authenticated and request.method == "GET":
        return redirect_to_login(request.get_full_path(), _login_url())
    refusal = _refusal(request)
    if refusal:
        return HttpResponse(f"{refusal}\n", status=403, content_type="text/plain; charset=utf-8")
    body, status, headers = run_wsgi_app(_application(), _environ(request, path), buffered=True)
    response = HttpResponse(body, status=int(status[:3]))
    for name, value in headers:
        if name == "Set-Cookie":
            response.cookies.load(value)
        else:
            response[name] = value
    return response


def _environ(request: Any, path: str) -> dict[str, Any]:
    """Make the request's WSGI environ, since under ASGI there is none to pass on."""
    root = request.path.removesuffix(path).rstrip("/")
    return {
        **request.META,
        "SCRIPT_NAME": root.encode().decode("latin-1"),  # WSGI has paths as Latin-1
        "PATH_INFO": f"/{path}".encode().decode("latin-1"),
        "HTTP_HOST": request.get_host(),
        "CONTENT_LENGTH": str(len(request.body)),
        "wsgi.input": BytesIO(request.body),
        "wsgi.url_scheme": request.scheme,
        "unijob.user": request.user,
    }


def _login_url() -> str | None:
    try:
        return str(reverse("admin:login"))
    except NoReverseMatch:
        return None  # LOGIN_URL


# A job is retried at once, and not at the end of a request's transaction.
for _alias in connections:
    transaction.non_atomic_requests(_alias)(_view)

app_name = "unijob"
# The dashboard refuses a change from another origin by itself.
urlpatterns = [re_path(r"^(?P<path>.*)$", csrf_exempt(_view), name="dashboard")]
