"""Putting the Flask application together."""

import re
from datetime import UTC, datetime

import msgspec
from flask import Flask, Response, g, render_template
from jinja2 import StrictUndefined
from markupsafe import Markup, escape
from werkzeug.exceptions import HTTPException

from unijob import _clock
from unijob._admin.showing import UNKNOWN, counted, span
from unijob._dashboard import actions, metrics, notices, pages
from unijob._dashboard.guard import Policy, add_headers
from unijob._dashboard.readings import Readings
from unijob._dashboard.receipts import Receipts
from unijob._serialization.envelope import new_id
from unijob.errors import UnijobError


def create(policy: Policy) -> Flask:
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 2**16
    app.extensions["readings"] = Readings()
    app.extensions["receipts"] = Receipts()
    app.before_request(policy.check)
    app.after_request(add_headers)
    app.after_request(notices.forget_what_was_shown)
    for routes in (pages.routes, actions.routes, metrics.routes):
        app.register_blueprint(routes)
    app.register_error_handler(HTTPException, _explain)
    app.register_error_handler(UnijobError, _explain)
    app.context_processor(lambda: {"notice": notices.to_show()})
    templates = app.jinja_env
    templates.undefined = StrictUndefined
    templates.trim_blocks = templates.lstrip_blocks = True
    templates.globals["new_ticket"] = new_id
    templates.filters.update(
        count=_count, counted=counted, span=span, relative=_relative, moment=_moment, json_text=_json_text
    )
    templates.filters["with_code"] = _with_code
    return app


def _explain(error: Exception) -> tuple[str | Response, int]:
    status, text = 503, str(error)
    if isinstance(error, HTTPException):
        status, text = error.code or 500, error.description or ""
    if "policy" not in g:  # `authorize` has raised
        return Response("The check of who may see this dashboard has failed.\n", mimetype="text/plain"), status
    return render_template("error.html", text=text), status


def _with_code(text: str) -> Markup:
    """Show as code what a message for the terminal has in backticks."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _count(number: int | None) -> str:
    return UNKNOWN if number is None else f"{number:,}"


def _moment(at: datetime | float) -> datetime:
    return at.astimezone(UTC) if isinstance(at, datetime) else datetime.fromtimestamp(at, UTC)


def _relative(at: datetime) -> str:
    seconds = (at - _clock.now()).total_seconds()
    if abs(seconds) < 1:
        return "now"
    if seconds > 0:
        return f"in {span(seconds)}"
    return f"{span(-seconds)} ago"
