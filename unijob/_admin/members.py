"""The members of a flow that has not ended."""

from typing import NamedTuple

from unijob._features.flows.plan import Node, Plan
from unijob._serialization.envelope import Envelope

_SHOWN = 100


class Member(NamedTuple):
    """A job, or a chain or group of them. Only a job has a name and an id."""

    kind: str
    depth: int
    job: str | None
    id: str | None
    state: str


class Members(NamedTuple):
    first: list[Member]
    more: int
    """How many follow those."""
    failed: list[Member]
    """The first jobs that have failed, wherever they stand."""
    more_failed: int


def members_of(plan: Plan) -> Members:
    """Raises `Gone` if the flow has ended."""
    size = plan.node(0).end
    states = states_of(plan, 0, size)
    first: list[Member] = []
    for at, node in sorted(plan.nodes(0, min(size, _SHOWN)).items()):
        depth = 0 if node.parent is None else first[node.parent].depth + 1
        first.append(_member(node, depth, states[at]))
    positions = [at for at, state in states.items() if state == "failed"]
    nodes = [plan.node(at) for at in positions[:_SHOWN]]
    failed = [_member(node, 0, "failed") for node in nodes if node.envelope]
    return Members(first, size - len(first), failed, len(positions) - len(nodes))


def states_of(plan: Plan, start: int, end: int) -> dict[int, str]:
    """Return how far each member in that range is. One whose turn has not come is "planned"."""
    states = dict.fromkeys(range(start, end), "planned")
    states.update(dict.fromkeys(plan.sent(start, end), "sent"))
    states.update(dict.fromkeys(plan.running(start, end), "running"))
    states.update(dict.fromkeys(plan.parked(start, end), "failed"))
    states.update(plan.end_states(start, end))
    return states


def _member(node: Node, depth: int, state: str) -> Member:
    if not node.envelope:  # a chain or a group has a state only once it has ended
        return Member(node.kind, depth, None, None, "" if state == "planned" else state)
    envelope = Envelope.loads(node.envelope)
    return Member(node.kind, depth, envelope.job, envelope.id, state)
