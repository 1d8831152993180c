"""Putting the Flask application together."""

from datetime import UTC, datetime
from urllib.parse import unquote

import msgspec
from flask import Flask, Response, g, render_template, request
from jinja2 import StrictUndefined
from werkzeug.exceptions import HTTPException

from unijob import _clock
from unijob._admin.showing import UNKNOWN, span
from unijob._dashboard import actions, metrics, pages
from unijob._dashboard.guard import Policy, add_headers
from unijob.errors import UnijobError


def create(policy: Policy) -> Flask:
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 2**16
    app.before_request(policy.check)
    app.after_request(add_headers)
    app.after_request(_forget_what_was_said)
    for routes in (pages.routes, actions.routes, metrics.routes):
        app.register_blueprint(routes)
    app.register_error_handler(HTTPException, _explain)
    app.register_error_handler(UnijobError, _explain)
    app.context_processor(_what_was_said)
    app.jinja_env.undefined, app.jinja_env.trim_blocks, app.jinja_env.lstrip_blocks = StrictUndefined, True, True
    app.jinja_env.filters |= {"count": _count, "span": span, "relative": _relative, "moment": _moment}
    app.jinja_env.filters["json_text"] = lambda value: msgspec.json.encode(value).decode()
    return app


def _explain(error: Exception) -> tuple[str | Response, int]:
    status, text = (error.code or 500, error.description) if isinstance(error, HTTPException) else (503, str(error))
    if "policy" not in g:  # `authorize` has raised
        return Response("The check of who may see this dashboard has failed.\n", mimetype="text/plain"), status
    return render_template("error.html", text=text), status


def _what_was_said() -> dict[str, str]:
    """An action leaves its message in a cookie, and the page that follows shows it once."""
    g.has_shown = actions.SAID in request.cookies
    return {"said": unquote(request.cookies.get(actions.SAID, ""))}


def _forget_what_was_said(response: Response) -> Response:
    if g.get("has_shown"):
        response.delete_cookie(actions.SAID, request.script_root or "/")
    return response


def _count(number: int | None) -> str:
    return UNKNOWN if number is None else f"{number:,}"


def _moment(at: datetime | float) -> datetime:
    return at.astimezone(UTC) if isinstance(at, datetime) else datetime.fromtimestamp(at, UTC)


def _relative(at: datetime) -> str:
    seconds = (at - _clock.now()).total_seconds()
    return "now" if abs(seconds) < 1 else f"in {span(seconds)}" if seconds > 0 else f"{span(-seconds)} ago"
