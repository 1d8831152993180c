"""A flow's first message: storing the plan that it carries, starting the flow, and withdrawing an unsent one."""

import msgspec

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._features.cancel.requests import is_cancelled
from unijob._features.flows.advancing import Advance
from unijob._features.flows.plan import FLOW, KEPT_UNFINISHED, Draft, Plan
from unijob._features.results import records
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure, Parked
from unijob.errors import FlowError

MISSING = "its flow is not in this worker's store; give every worker the same store=, and retry it"
MISSING_OR_REFUSED = f"{MISSING}; or, if the flow's enqueue raised an error, discard it"

_NO_ARGUMENTS = msgspec.Raw(b"[[],{}]")
_WITHDRAWN = -1  # the sender claims the flow's start under this number, and a worker under 0
_MAY_ARRIVE_FOR = 86_400.0


def without_draft(message: Envelope) -> Envelope:
    return message.replace(arguments=_NO_ARGUMENTS)


def start(message: Envelope, plan: Plan, at: int, adapter: Adapter) -> None:
    if not plan.exists():
        if has_ended(plan):
            return
        store_the_plan(message, plan)  # a relay that lacks the keys has left that to the worker
    if plan.exists():
        Advance(plan, adapter, 0).start()
    elif not (plan.store.read(_tombstone(plan)) or is_cancelled(plan.store, plan.id, job=FLOW, enqueued_at=None)):
        # The mark of a flow that was withdrawn may have gone by now.
        is_old = (_clock.now() - message.enqueued_at).total_seconds() >= _MAY_ARRIVE_FOR
        adapter.park(Parked.of(message, Failure.of(FlowError(MISSING_OR_REFUSED if is_old else MISSING))))


def is_stored(plan: Plan) -> bool:
    """Whether an earlier try to send this flow has left a plan that can be started."""
    if not plan.exists():
        return False
    if plan.claimant(0) == _WITHDRAWN:  # the store went down in the middle of that
        plan.abandon()
        return False
    return True


def store_the_plan(message: Envelope, plan: Plan) -> None:
    """This does nothing if the message no longer carries the draft."""
    drafts, _ = msgspec.json.decode(message.arguments, type=tuple[list[Draft], object])
    for draft in drafts:
        now = _clock.now()
        waiting = records.StoredResult(
            job=FLOW, state="waiting", changed_at=now, kept_until=now + KEPT_UNFINISHED, enqueued_at=message.enqueued_at
        )
        records.write(plan.store, plan.id, waiting)
        plan.create(draft)


def withdraw(plan: Plan, *, may_arrive: bool) -> None:
    """Delete a flow whose first message was not confirmed, unless that did arrive and a worker has started it."""
    if not plan.exists() or not plan.claim(0, _WITHDRAWN):
        return
    if not plan.exists():  # it has just run to its end, and only that claim is left
        plan.delete()
        return
    if may_arrive:  # it is then dropped, and not parked as the sign of a wrong store
        plan.store.change(_tombstone(plan), lambda old: (b"withdrawn", _MAY_ARRIVE_FOR, None))
    records.forget(plan.store, plan.id)
    plan.abandon()


def has_ended(plan: Plan) -> bool:
    record = records.read(plan.store, plan.id)
    return record is not None and record.state in records.FINISHED


def _tombstone(plan: Plan) -> str:
    return f"withdrawn:{plan.id}"
