"""Ending the cancelled members of a flow at once.

A worker drops a cancelled job only when that is due, which may be in a month. So `cancel` sends a control message, and
the worker that gets it tells the flow. A member that is running is left to end by itself, since it may yet succeed.
"""

from contextlib import suppress

import msgspec

from unijob._adapter.base import Adapter
from unijob._config.settings import settings
from unijob._features.base import control_message
from unijob._features.flows.advancing import Advance, show_parked
from unijob._features.flows.control import send_later
from unijob._features.flows.plan import Ending, Gone, Node, Plan, place_of
from unijob._features.flows.sending import planned_backend
from unijob._features.pause.control import forget_copy, keep_copy
from unijob._serialization.envelope import Envelope, is_own_id
from unijob.errors import BrokerError
from unijob.store.base import Store

CANCELLED = "unijob.flow.cancelled"

_HEARD_WITHIN = 3.0  # by then every worker knows of the cancel
_LAST_LOOK = msgspec.Raw(b'"last look"')


def find(store: Store, id: str) -> tuple[Plan, int] | None:
    """Return the unfinished flow that has this id, or has a member with it, and that member's position."""
    plan = Plan(store, id)
    if plan.exists():
        return plan, 0
    if not is_own_id(id):
        return None
    flow_id, at = place_of(id)
    plan = Plan(store, flow_id)
    with suppress(Gone):
        if at and at < plan.node(0).end:  # the job for `on_failure` stands after the members, and is none of them
            return plan, at
    return None


def announce(plan: Plan, at: int) -> None:
    """Have a worker end the job at this position, or all jobs for position 0. Raises `BrokerError`."""
    try:
        node = _whose_queue(plan, at)
    except Gone:
        return
    adapter = planned_backend(node) or settings().adapter
    if adapter.in_caller:  # nothing waits there
        return
    message = control_message(CANCELLED, adapter, Envelope.loads(node.envelope).queue, 0)
    message = message.replace(flow=f"{plan.id}:{at}").versioned()
    keep_copy(adapter, message)
    try:
        adapter.send([settings().keys.seal(message)])
    except BrokerError:
        forget_copy(adapter, message)
        raise


def end_cancelled(message: Envelope, plan: Plan, at: int, adapter: Adapter) -> None:
    plan.store.vet()
    try:
        end = plan.node(at).end
    except Gone:
        return
    ended, parked = plan.ended(at, end), plan.parked(at, end)
    for member in sorted(plan.sent(at, end) - plan.running(at, end)):
        if ended.get(member, message.id) != message.id:
            continue
        if member in parked:
            plan.note_parked(member, None)
            show_parked(plan)
        Advance(plan, adapter, member).end(Ending("cancelled", by=message.id))
    # A worker that has not heard of the cancel may be sending a member just now, or a member's retry.
    if message.arguments != _LAST_LOOK and plan.exists() and not plan.ending(at):
        send_later(adapter, message.replace(arguments=_LAST_LOOK), _HEARD_WITHIN)


def _whose_queue(plan: Plan, at: int) -> Node:
    """The message goes where `on_failure` will, so that it reaches a worker whenever that job could run."""
    on_failure = plan.head().on_failure
    if on_failure is not None:
        node = plan.node(on_failure)
        if node.envelope:
            return node
    node = plan.node(at)
    while not node.envelope:  # a chain or a group
        at += 1
        node = plan.node(at)
    return node
