"""What the command and the dashboard say of a cancel."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from unijob._adapter.base import Adapter
from unijob._admin import detail
from unijob._admin.cancel import cancel_all, require_ids

_ENDED = {
    "succeeded": "has already succeeded",
    "discarded": "was already discarded",
    "cancelled": "was cancelled before",
    "ended": "has already ended",
}


class Cancellation(NamedTuple):
    """What is known of a job that somebody has tried to cancel."""

    text: str
    took_effect: bool


def cancel_and_tell(adapters: Mapping[str, Adapter], ids: Sequence[str]) -> list[Cancellation]:
    """Cancel these jobs, and say what that meant for each. The search of the queues does not hold the cancel up."""
    require_ids(ids)
    wanted = [detail.Detail(id) for id in ids]
    detail.glance(wanted, adapters)
    cancel_all(ids)
    detail.search([each for each in wanted if each.state == "unknown"], adapters)
    return [_cancellation_of(each) for each in wanted]


def _cancellation_of(found: detail.Detail) -> Cancellation:
    if found.state == "unknown":
        places = " where unijob can search" if found.unsearched else ""
        text = f"No job with the id {found.id} was found{places}. It will not start, if a job has that id."
        return Cancellation(text, took_effect=False)
    if found.state in _ENDED:
        return Cancellation(f"{found.id} {_ENDED[found.state]}, so there was nothing to cancel.", took_effect=False)
    if found.cancelled:
        return Cancellation(f"{found.id} was cancelled before.", took_effect=False)
    if found.state == "running":
        return Cancellation(f"Cancelled {found.id}. Its run is told to stop.", took_effect=True)
    return Cancellation(f"Cancelled {found.id}.", took_effect=True)
