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
    return (
        True
        if user.has_perm("unijob.change_dashboard")
        else "read"
        if user.has_perm("unijob.view_dashboard")
        else False
    )


@cache
def _application() -> WSGIApplication:
    options = {name.lower(): value for name, value in getattr(settings, "UNIJOB_DASHBOARD", {}).items()}
    return dashboard.wsgi(authorize=_authorize, **options)


def _view(request: Any, path: str) -> Any:
    from werkzeug.test import run_wsgi_app

    if not request.user.is_authenticated and request.method == "GET":
        return redirect_to_login(request.get_full_path(), _login_url())
    # Under ASGI there is no environ to pass on. WSGI has paths as Latin-1.
    root, inner = (part.encode().decode("latin-1") for part in (request.path.removesuffix(path).rstrip("/"), path))
    environ = request.META | {"SCRIPT_NAME": root, "PATH_INFO": f"/{inner}", "HTTP_HOST": request.get_host()}
    environ |= {"wsgi.input": BytesIO(request.body), "CONTENT_LENGTH": str(len(request.body))}
    environ |= {"wsgi.url_scheme": request.scheme, "unijob.user": request.user}
    body, status, headers = run_wsgi_app(_application(), environ, buffered=True)
    response = HttpResponse(body, status=int(status[:3]))
    for name, value in headers:
        if name == "Set-Cookie":
            response.cookies.load(value)
        else:
            response[name] = value
    return response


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
