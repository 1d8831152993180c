"""What the buttons do. Each says what it did on the page that follows, and asks first if it cannot be undone."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import wraps
from urllib.parse import quote

from flask import Blueprint, abort, redirect, render_template, request, url_for
from werkzeug import Response

from unijob import _clock
from unijob._adapter.protocols import offset
from unijob._admin import failed, pause, schedules
from unijob._admin.cancel import cancel_all
from unijob._dashboard.pages import chosen_adapters, selection_in
from unijob._features.schedules.declaring import declared
from unijob.errors import UnijobError

routes = Blueprint("actions", __name__)

SAID = "unijob_said"


def _action(function: Callable[..., str]) -> Callable[..., Response]:
    @wraps(function)
    def act(**parts: str) -> Response:
        try:
            said = function(**parts)
        except UnijobError as error:
            said = f"That has failed. {error}"
        response = redirect(_back(), 303)
        response.set_cookie(
            SAID, quote(said[:400]), 60, path=request.script_root or "/", httponly=True, samesite="Strict"
        )
        return response

    return act


@routes.post("/queues/<any(pause, resume):change>")
@_action
def queue(change: str) -> str:
    name = request.form["queue"]
    if change == "resume":
        pause.resume(name)
        return f"Resumed {name}."
    pause.pause(name)
    return f"Paused {name}. Within 2 s, no job of it starts any more."


@routes.post("/failed/<any(retry, discard):change>")
@_action
def parked(change: str) -> str:
    selection, adapters = selection_in(request.form), chosen_adapters(request.form)
    if change == "discard" or not selection.ids:
        conditions = [f"{word} {value}" for word, key in _CONDITIONS if (value := request.form.get(key))]
        which = (
            "the failed job " + ", ".join(selection.ids)
            if selection.ids
            else " ".join(["all failed jobs", *conditions])
        )
        then = "Discarding deletes for good." if change == "discard" else "They run again, with their counts reset."
        asked_at = _confirm(f"{change.capitalize()} {which}?", then, change.capitalize())
        selection = replace(selection, until=asked_at)  # not those that have failed since
    removal, notes = failed.Removal(), []
    for adapter in adapters.values():
        try:
            (failed.retry if change == "retry" else failed.discard)(adapter, selection, removal)
        except UnijobError as error:
            notes.append(f"Then it failed. {error}")
    for reason, count in Counter(removal.refused.values()).items():
        notes.append(f"{count:,} cannot be retried: {reason}.")
    if removal.unreadable:
        notes.append(f"Messages that cannot be read stay parked: {len(removal.unreadable):,}.")
    done = f"{len(removal.done):,} {'job' if len(removal.done) == 1 else 'jobs'}"
    return " ".join([f"{'Retried' if change == 'retry' else 'Discarded'} {done}.", *notes])


_CONDITIONS = [
    ("named", "job"),
    ("that match", "name"),
    ("with", "error"),
    ("in the queue", "queue"),
    ("on the backend", "backend"),
]


@routes.post("/cancel")
@_action
def cancel() -> str:
    id = request.form["id"]
    _confirm(
        f"Cancel the job {id}?", "It will not start, a run of it is stopped, and it is not retried.", "Cancel the job"
    )
    cancel_all([id])
    return f"Cancelled {id}."


@routes.post("/schedules/run")
@_action
def run_now() -> str:
    if (name := request.form["name"]) not in declared():
        abort(404, "No schedule has that name.")
    _confirm(f"Run {name} now?", "Its job is enqueued once more. Its next tick stays as it is.", "Run now")
    sent = schedules.run_now(name)
    return f"Enqueued {sent.job} as {sent.id}." if sent else "A hook has skipped the job."


def _confirm(question: str, consequence: str, button: str) -> datetime:
    """Answer with the question, unless this request confirms it. Returns when it was asked."""
    if not (asked_at := offset(request.form.get("asked_at", ""))):
        fields = [*request.form.items(multi=True), ("asked_at", int(_clock.now().timestamp() * 1e6))]
        facts = {"question": question, "consequence": consequence, "button": button, "fields": fields, "back": _back()}
        abort(Response(render_template("confirm.html", **facts), mimetype="text/html"))
    return datetime.fromtimestamp(min(asked_at / 1e6, _clock.now().timestamp()), UTC)


def _back() -> str:
    """The page that the button was on. It is built anew, so that a form cannot lead to another site."""
    return url_for("pages.overview") + quote(request.form.get("back", "").lstrip("/"), safe="/?&=%+")
