"""What the buttons do. Each says what it did on the page that follows, and asks first if it cannot be undone.

Every form has a ticket, which makes it work once. A button that needs a confirmation leads to a page of its own, whose
address holds the form, so that it can be reloaded. That page sends the form again, with `confirmed`.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from flask import Blueprint, abort, g, redirect, render_template, request, url_for
from werkzeug import Response

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import offset
from unijob._admin import failed, pause, schedules, status
from unijob._admin.cancellations import cancel_and_tell
from unijob._admin.showing import counted
from unijob._dashboard import notices
from unijob._dashboard.choices import FILTERS, adapters, failed_sets_in, filters_in, id_in, selection_in, tallies_in
from unijob._dashboard.readings import readings
from unijob._dashboard.receipts import KEPT, Receipt, receipts
from unijob._features.schedules.declaring import declared
from unijob._serialization.envelope import is_own_id, new_id
from unijob.errors import UnijobError

if TYPE_CHECKING:
    from werkzeug.datastructures import MultiDict

routes = Blueprint("actions", __name__)


@routes.post("/queues/<any(pause, resume):change>")
def queue(change: str) -> Response:
    """This needs no ticket, since doing it twice changes nothing."""
    try:
        return _back_with(_pause_or_resume(change, request.form["queue"]))
    except UnijobError as error:
        return _back_with(Receipt.of_failure(error))


def _pause_or_resume(change: str, name: str) -> Receipt:
    if change == "resume":
        pause.resume(name)
        return Receipt("good", f"Resumed {name}.")
    caveat = pause.caveat(adapters().values(), name)
    if all(status.is_only_the_hosts(adapter, name) for adapter in adapters().values()):
        return Receipt("bad", f"Nothing was paused. {caveat or 'Name one queue.'}")
    pause.pause(name)
    return Receipt("good", f"Paused {name}. {caveat or 'Within 2 s, no job of it starts any more.'}")


@routes.post("/failed/<any(retry, discard):change>")
def parked(change: str) -> Response:
    selection, chosen = selection_in(request.form), failed_sets_in(request.form)
    if change == "discard" or not selection.ids:
        _require_a_confirmation(url_for(".confirm_parked", change=change))
    expected = len(selection.ids) or offset(request.form.get("expected", ""))
    removal = failed.Removal()

    def progress() -> str:
        return f"{change.capitalize()}ing {counted(expected)}: {len(removal.done):,} so far."

    return _once(lambda: _remove(change, chosen.values(), selection, expected, removal), progress)


def _remove(
    change: str, chosen: Iterable[Adapter], selection: failed.Selection, expected: int, removal: failed.Removal
) -> Receipt:
    act, verb = (failed.retry, "Retried") if change == "retry" else (failed.discard, "Discarded")
    troubles = []
    for adapter in chosen:
        try:
            act(adapter, selection, removal)
        except UnijobError as error:
            troubles.append(f"Then it failed. {error}")
    for reason, count in Counter(removal.refused.values()).items():
        troubles.append(f"{count:,} cannot be retried: {reason}.")
    if removal.unreadable:
        troubles.append(f"Messages that cannot be read stay parked: {len(removal.unreadable):,}.")
    done = len(removal.done)
    if troubles:
        return Receipt("bad", " ".join([f"{verb} {done:,} of {counted(expected)}.", *troubles]))
    if done < expected:
        return Receipt(
            "warn", f"{verb} {done:,} of {counted(expected)}. {expected - done:,} had already left the failed set."
        )
    return Receipt("good", f"{verb} {counted(done)}.")


@routes.get("/confirm/failed/<any(retry, discard):change>")
def confirm_parked(change: str) -> str:
    action, verb = url_for(".parked", change=change), change.capitalize()
    if change == "discard":
        consequence = "Discarding deletes for good."
    else:
        consequence = "They run again, with their counts reset."
    selection = selection_in(request.args)
    if selection.ids:
        return _ask(action, f"{verb} the failed job {', '.join(selection.ids)}?", consequence, verb)

    groups = []
    for reading in tallies_in(request.args).values():
        tally = reading.complete
        if not tally:
            return _ask(action, f"{verb} failed jobs?", consequence, None, counting=reading, trouble=[])
        groups += tally.groups(selection)
    if not groups:
        return _ask(action, "No failed job matches any more.", "", None)
    expected = sum(group.size for group in groups)
    words = [verb, counted(expected, "failed job")]
    words += [FILTERS[key].format(value) for key, value in filters_in(request.args).items()]
    if len(adapters()) > 1 and request.args.get("backend"):
        words.append(f"on the backend {request.args['backend']}")
    until = max(group.latest.failed_at for group in groups)  # so that it hits no job that was not counted
    more = {"expected": expected, "until": until.isoformat()}
    return _ask(action, f"{' '.join(words)}?", consequence, f"{verb} {counted(expected)}", more=more)


@routes.post("/cancel")
def cancel() -> Response:
    id, every = id_in(request.form), adapters()
    _require_a_confirmation(url_for(".confirm_cancel"))

    def act() -> Receipt:
        [cancellation] = cancel_and_tell(every, [id])
        return Receipt("good" if cancellation.took_effect else "warn", cancellation.text)

    return _once(act, lambda: f"Cancelling {id}, and looking for it.")


@routes.get("/confirm/cancel")
def confirm_cancel() -> str:
    consequence = "It will not start, a run of it is stopped, and it is not retried."
    return _ask(url_for(".cancel"), f"Cancel the job {id_in(request.args)}?", consequence, "Cancel the job")


@routes.post("/schedules/run")
def run_now() -> Response:
    name = _schedule_in(request.form)
    _require_a_confirmation(url_for(".confirm_run_now"))

    def act() -> Receipt:
        sent = schedules.run_now(name)
        if not sent:
            return Receipt("warn", "A hook has skipped the job.")
        return Receipt("good", f"Enqueued {sent.job} as {sent.id}.")

    return _once(act, lambda: f"Enqueuing the job of {name}.")


@routes.get("/confirm/schedules/run")
def confirm_run_now() -> str:
    consequence = "Its job is enqueued once more. Its next tick stays as it is."
    return _ask(url_for(".run_now"), f"Run {_schedule_in(request.args)} now?", consequence, "Run now")


def _schedule_in(values: "MultiDict[str, str]") -> str:
    if values["name"] not in declared():
        abort(404, "No schedule has that name.")
    return values["name"]


def _require_a_confirmation(page: str) -> None:
    """Answer with the way to that page, unless this request comes from it."""
    if "confirmed" not in request.form:
        fields = request.form.copy()
        fields["ticket"] = new_id()  # each press of the button asks anew
        abort(redirect(f"{page}?{urlencode(list(fields.items(multi=True)))}", 303))


def _ask(
    action: str, question: str, consequence: str, button: str | None, more: dict[str, Any] | None = None, **facts: Any
) -> str:
    """Render a confirmation, or the receipt of one that was given. `more` are fields for the action."""
    if not g.may_change:
        abort(403, "This dashboard is read-only for you.")
    fields = request.args.copy()
    fields.poplist("token")
    for name, value in {**(more or {}), "confirmed": "yes"}.items():
        fields[name] = str(value)
    return render_template(
        "confirm.html",
        action=action,
        question=question,
        consequence=consequence,
        button=button,
        fields=fields.items(multi=True),
        receipt=receipts().get(request.args.get("ticket", "")),
        back=_back(request.args),
        **facts,
    )


def _once(act: Callable[[], Receipt], progress: Callable[[], str]) -> Response:
    ticket = request.form.get("ticket", "")
    if not is_own_id(ticket) or _is_too_old(ticket):
        return _back_with(Receipt("bad", "Nothing was done, since that page was too old. Try again."))
    cached = readings()

    def act_and_forget() -> Receipt:
        try:
            return act()
        finally:
            cached.forget()

    return _back_with(receipts().once(ticket, act_and_forget, progress), ticket)


def _is_too_old(ticket: str) -> bool:
    """Tell whether its receipt may have expired. An id starts with its time, in nanoseconds."""
    return int(ticket[:16], 16) / 1e9 < time.time() - KEPT


def _back_with(receipt: Receipt, ticket: str = "") -> Response:
    response = redirect(_back(request.form), 303)
    notices.leave(response, receipt, ticket)
    return response


def _back(values: "MultiDict[str, str]") -> str:
    """Return the page that the button was on. It is built anew, so that a form cannot lead to another site."""
    return url_for("pages.overview") + quote(values.get("back", "").lstrip("/"), safe="/?&=%+")
