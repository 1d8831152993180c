"""What follows when a flow starts, or one of its members ends. Any of it may be repeated after a kill."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.bulk import batches
from unijob._enqueue.enqueue import try_to_send
from unijob._enqueue.routing import route
from unijob._features.cancel.requests import Requests, is_cancelled
from unijob._features.flows.plan import FLOW, Ending, Gone, Node, Plan
from unijob._features.results import records
from unijob._hooks.events import emit
from unijob._job.options import DEFAULT_BACKEND
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob._serialization.previous import with_previous
from unijob.errors import EnqueueError, FlowError, JobCancelled, SendRefused

log = logging.getLogger("unijob")

_MOST_VALUES = 64  # a group's list may be as large as so many messages


@dataclass
class _Inline:
    waiting: dict[str, deque[Callable[[], object]]] = field(default_factory=dict)
    """By flow, the inline jobs that are to run next. Run from inside each other, a long chain would overflow."""


class Advance:
    def __init__(self, plan: Plan, here: Adapter, member: int) -> None:
        """`member` is the position of the job that has ended, or 0 for the flow's start."""
        self._plan, self._here, self._member = plan, here, member
        self._todo: deque[Callable[[], None]] = deque()
        self._unsent: EnqueueError | None = None
        """Why some job was passed over. It is raised at the end, so that the caller tries again later."""

    def start(self) -> None:
        def start() -> None:
            if self._plan.claim(0, self._member):
                self._plan.started()
                self._start(0)

        self._work(start)

    def end(self, ending: Ending) -> None:
        self._work(partial(self._end_job, self._member, ending))

    def park(self, job_id: str, error: Failure | None) -> None:
        """The flow waits for a retry or a discard."""

        def park() -> None:
            self._plan.note_parked(self._member, job_id)
            show_parked(self._plan, error)
            self._alert(error)

        self._work(park)

    def _work(self, *first: Callable[[], None]) -> None:
        inline, id = runtime[_Inline].waiting, self._plan.id
        outermost = id not in inline and self._here.in_caller
        if outermost:
            inline[id] = deque()
        self._todo.extend(first)
        try:
            with suppress(Gone):
                while self._todo:
                    self._todo.popleft()()
            if not self._plan.exists():  # it has ended meanwhile, and what was written since would stay for ever
                self._plan.delete()
            if outermost:
                _run_inline(inline[id])
            if self._unsent:
                raise self._unsent
        finally:
            if outermost:
                del inline[id]

    def _end_job(self, at: int, ending: Ending) -> None:
        first = self._plan.end(at, ending)
        if first.by != ending.by:  # if both went on, what follows could be sent twice
            return
        node = self._plan.node(at)
        if first.state != "succeeded" and (not node.tolerated or self._is_cancelled()):
            self._alert(failure_of(first))
        self._ended(at, node, first)

    def _end_unsent(self, at: int, envelope: Envelope) -> None:
        """The job was cancelled before its turn."""
        job = registry.find(envelope.job)
        if job and job.options.keep_result:
            records.note(self._plan.store, job, envelope, "cancelled")
        emit("cancelled", envelope)
        self._end_job(at, Ending("cancelled"))

    def _end(self, at: int, ending: Ending) -> None:
        self._ended(at, self._plan.node(at), self._plan.end(at, ending))

    def _ended(self, at: int, node: Node, ending: Ending) -> None:
        if node.parent is None:
            self._finish(ending)
        elif node.in_group:
            if self._plan.leave(node.parent, at):
                self._todo.append(partial(self._end_group, node.parent))
        elif node.next is None or ending.state != "succeeded":
            self._todo.append(partial(self._end, node.parent, ending))
        elif self._plan.claim(node.next, self._member):
            self._todo.append(partial(self._start, node.next))

    def _end_group(self, at: int) -> None:
        group = self._plan.node(at)
        endings = self._plan.endings(list(_members(at, self._plan.nodes(at, group.end))))
        failed = [each for each in endings if each.state != "succeeded"]
        if failed and (not group.allow_failure or self._is_cancelled()):
            return self._end(at, failed[0])
        values = [each.value if each.state == "succeeded" else encoded(failure_of(each)) for each in endings]
        value = next((each for each in values if isinstance(each, Failure)), None) or f"[{','.join(map(str, values))}]"
        if isinstance(value, str) and len(value) > (most := _MOST_VALUES * settings().max_size):
            value = Failure("SerializationError", f"A group's values are larger than {most:,} bytes; return keys.")
        return self._end(at, Ending("succeeded", value))

    def _is_cancelled(self) -> bool:
        return is_cancelled(self._plan.store, self._plan.id, job=FLOW, enqueued_at=None)

    def _finish(self, ending: Ending) -> None:
        head, now = self._plan.head(), _clock.now()
        cancelled = ending.state == "cancelled" or (ending.state != "succeeded" and self._is_cancelled())
        record = records.Record(
            job=FLOW,
            state="discarded" if cancelled else ending.state,
            cancelled=cancelled,
            changed_at=now,
            kept_until=now + head.keep_result,
            enqueued_at=head.enqueued_at,
            value=ending.value,
            errors=[ending.error] if ending.error else [],
            returned_by=head.jobs,
        )
        records.write(self._plan.store, self._plan.id, record)
        self._plan.delete()

    def _alert(self, error: Failure | None) -> None:
        at = self._plan.head().on_failure
        if at is None or not self._plan.claim(at, self._member) or self._plan.sent(at, at + 1):
            return
        node = self._plan.node(at)
        if not node.envelope:
            return
        alert = _due(node).replace(flow=None).versioned()
        alert = alert.replace(arguments=with_previous(alert.arguments, encoded(error)))
        earlier, self._unsent = self._unsent, None
        self._send({at: self._route(node, alert)})
        if self._unsent:  # the flow must not end yet, since its plan holds the only copy of that job
            raise self._unsent
        self._unsent = earlier

    def _start(self, at: int) -> None:
        """Send the jobs with which the member at this position begins."""
        node = self._plan.node(at)
        while node.kind == "chain":
            at += 1
            node = self._plan.node(at)
        nodes = self._plan.nodes(at, node.end) if node.end > at + 1 else {at: node}
        sent = self._plan.sent(at, node.end)
        cancels = Requests.of(self._plan.store)
        cancels.look()
        jobs, pending = {}, [at]
        while pending:
            at = pending.pop()
            node = nodes[at]
            if node.kind == "chain":
                pending.append(at + 1)
            elif node.kind == "group":
                members = list(_members(at, nodes))
                pending += reversed(members)
                if not members:
                    self._todo.append(partial(self._end_group, at))
            elif not node.envelope:
                self._todo.append(partial(self._end_job, at, Ending("discarded")))
            elif at not in sent:
                envelope = _due(node)
                if cancels.cover(envelope):  # sent, it could wait long before a worker drops it
                    self._todo.append(partial(self._end_unsent, at, envelope))
                else:
                    jobs[at] = self._route(node, envelope)
        self._send(jobs)

    def _route(self, node: Node, envelope: Envelope) -> tuple[Adapter, Envelope]:
        if not settings().backends:
            return self._here, envelope
        try:
            routed = route(envelope, registry.options_of(envelope.job))
        except Exception as error:  # a function for its backend may raise anything
            adapter = planned_backend(node) or self._here
            log.warning("%s[%s] goes to %s as planned. %s", envelope.job, envelope.id, adapter.name, Failure.of(error))
            return adapter, envelope
        return routed.adapter, routed.envelope

    def _send(self, jobs: dict[int, tuple[Adapter, Envelope]]) -> None:
        by_backend: dict[Adapter, list[Envelope]] = defaultdict(list)
        positions = {}
        for at, (adapter, envelope) in jobs.items():
            by_backend[adapter].append(envelope)
            positions[envelope.id] = at
        inline = runtime[_Inline].waiting.get(self._plan.id)
        for adapter, envelopes in by_backend.items():
            for batch in batches(envelopes, adapter.batch_size):
                by_position = {positions[each.id]: each for each in batch}
                if inline is not None:
                    inline.append(partial(self._hand_over, adapter, by_position))
                elif not self._hand_over(adapter, by_position):
                    break  # the other backends still get theirs

    def _hand_over(self, adapter: Adapter, jobs: dict[int, Envelope]) -> bool:
        """Send a batch, and pass over the jobs that are refused. Returns False if the backend is down."""
        while jobs:
            try:
                accepted = {envelope.id for envelope in try_to_send(adapter, list(jobs.values()))}
            except EnqueueError as error:
                if adapter.in_caller:  # it is the job's own error
                    raise
                untried = self._sort_out(adapter, jobs, error)
                if untried is None:
                    return False
                jobs = untried
                continue
            if not adapter.in_caller:
                self._plan.note_sent(at for at, envelope in jobs.items() if envelope.id in accepted)
            for at, envelope in jobs.items():
                if envelope.flow and envelope.id not in accepted:  # its limit has dropped it
                    Advance(self._plan, self._here, at).end(Ending("discarded"))
                    self._plan.note_sent([at])
            break
        return True

    def _sort_out(self, adapter: Adapter, jobs: dict[int, Envelope], error: EnqueueError) -> dict[int, Envelope] | None:
        """Deal with a batch that has failed. Returns the jobs that are still to be tried, or None in an outage."""
        self._plan.note_sent(at for at, envelope in jobs.items() if envelope.id in error.confirmed)
        left = {at: envelope for at, envelope in jobs.items() if envelope.id not in error.confirmed}
        refusal = error.refusal
        refused = [at for at, envelope in left.items() if refusal and envelope.id in refusal.refused]
        if not (refusal and refused):
            self._unsent = error
            return None
        for at in refused:
            envelope = left.pop(at)
            if refusal.for_good:
                self._park_refused(adapter, at, envelope, refusal)
            else:
                self._unsent = error
        return left

    def _park_refused(self, adapter: Adapter, at: int, envelope: Envelope, refusal: SendRefused) -> None:
        """The job fails as if it had run."""
        failure, is_member = Failure.of(refusal.with_traceback(None)), bool(envelope.flow)
        if is_member:
            envelope = as_parked(self._plan, at, envelope)
        adapter.park(settings().keys.park(envelope, failure))
        emit("parked", envelope, failure)
        if envelope.flow:
            Advance(self._plan, self._here, at).park(envelope.id, failure)
        elif is_member:
            Advance(self._plan, self._here, at).end(Ending("failed", error=failure))
        self._plan.note_sent([at])


def planned_backend(node: Node) -> Adapter | None:
    """This is None for a backend that is no longer configured."""
    name = node.backend or DEFAULT_BACKEND
    return settings().named(name) if name in settings().names else None


def as_parked(plan: Plan, at: int, envelope: Envelope) -> Envelope:
    """A member whose failure is allowed leaves its flow when it is parked, and takes its value along."""
    with suppress(FlowError):
        if plan.node(at).tolerated:
            return plan.with_value(envelope, at).replace(flow=None).versioned()
    return envelope


def show_parked(plan: Plan, error: Failure | None = None) -> None:
    """Give the flow the state that its members have: failed while any is parked, and otherwise waiting."""
    shown = None
    while shown != (parked := any(plan.parked_jobs())):  # another process may park or retry one just now
        errors = {"errors": [error]} if error else {}
        records.amend(plan.store, plan.id, ["waiting", "failed"], state="failed" if parked else "waiting", **errors)
        shown = parked


def failure_of(ending: Ending) -> Failure:
    if ending.error:
        return ending.error
    return Failure.of(JobCancelled()) if ending.state == "cancelled" else Failure("Skip", "the job was discarded")


def encoded(failure: Failure | None) -> str:
    return msgspec.json.encode(failure and {"$": "failure", "v": msgspec.structs.astuple(failure)}).decode()


def _members(at: int, nodes: dict[int, Node]) -> Iterator[int]:
    member = at + 1
    while member < nodes[at].end:
        yield member
        member = nodes[member].end


def _due(node: Node) -> Envelope:
    envelope = Envelope.loads(node.envelope)
    if node.previous is None:
        return envelope
    now = _clock.now()
    run_at = now + node.wait if node.wait else envelope.run_at
    expires_at = max(run_at or now, now) + node.expires if node.expires else envelope.expires_at
    return envelope.replace(enqueued_at=now, run_at=run_at, expires_at=expires_at)


def _run_inline(waiting: deque[Callable[[], object]]) -> None:
    """An error goes to the caller once the failed job's siblings have run."""
    errors = []
    while waiting:
        try:
            waiting.popleft()()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
