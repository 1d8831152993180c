"""What a link or a form has chosen: the backends, and the jobs on them."""

from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from flask import abort, g

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import FailedSet, implements
from unijob._admin.failed import UNREADABLE, Selection
from unijob._admin.search import Search
from unijob._admin.tally import Position, Tally
from unijob._dashboard.readings import Reading, readings, wait_for
from unijob._serialization.envelope import JOB_ID

if TYPE_CHECKING:
    from werkzeug.datastructures import MultiDict

FILTERS = {
    "job": "named {}",
    "name": "whose name matches “{}”",
    "error_is": "with {}",
    "error": "whose error matches “{}”",
    "queue_is": "in the queue {}",
    "queue": "whose queue matches “{}”",
}
"""Each parameter has its wording here. A link gives whole names, and the filter's form what somebody has typed."""

_LONGEST = 200


def adapters() -> Mapping[str, Adapter]:
    found: Mapping[str, Adapter] = g.policy.adapters()
    return found


def failed_sets_in(values: Mapping[str, str]) -> Mapping[str, Adapter]:
    """Return the backend that is named, or else all that have a failed set."""
    name = values.get("backend")
    if not name:
        return {name: each for name, each in adapters().items() if implements(each, FailedSet)}
    if name not in adapters():
        abort(404, "No backend has that name.")
    return {name: adapters()[name]}


def tallies_in(values: Mapping[str, str], before: Position | None = None) -> dict[str, Reading[Tally]]:
    """Count those failed sets, and wait a moment for that."""
    found = {
        name: readings().refresh(("failed", adapter, before), partial(Tally, adapter, before))
        for name, adapter in failed_sets_in(values).items()
    }
    wait_for(found.values())
    return found


def filters_in(values: Mapping[str, str]) -> dict[str, str]:
    given = {key: values.get(key, "").strip()[:_LONGEST] for key in FILTERS}
    return {key: value for key, value in given.items() if value}


def selection_in(values: "MultiDict[str, str]") -> Selection:
    filters = filters_in(values)
    job = filters.get("job")
    return Selection(
        ids=values.getlist("id"),
        pattern="[?]" if job == UNREADABLE else job,  # in a glob, a bare ? would match any name of one letter
        queue=filters.get("queue_is"),
        error=filters.get("error_is"),
        until=time_in(values, "until"),
        search=Search(filters.get("name", ""), filters.get("queue", ""), filters.get("error", "")),
    )


def time_in(values: Mapping[str, str], key: str) -> datetime | None:
    if not values.get(key):
        return None
    try:
        time = datetime.fromisoformat(values[key])
    except ValueError:
        time = None
    if not time or not time.tzinfo:
        abort(400, f"{key} is not a time with its zone.")
    return time


def id_in(values: Mapping[str, str]) -> str:
    id = values.get("id", "").strip()
    if not JOB_ID.match(id):
        abort(404, "A job's id has up to 64 letters, digits, _ and -.")
    return id
