"""What follows when a flow starts, or one of its members ends. Any of it may be repeated after a kill."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.settings import settings
from unijob._features.cancel.requests import Requests, is_cancelled
from unijob._features.flows.plan import FLOW, Ending, Gone, Node, Plan
from unijob._features.flows.sending import Dispatch, Jobs
from unijob._features.results import records
from unijob._hooks.events import emit
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob._serialization.previous import with_previous
from unijob.errors import EnqueueError, JobCancelled, StoreError
from unijob.store.lock import Lock

_MOST_VALUES = 64  # a group's list may be as large as so many messages


@dataclass
class _Inline:
    waiting: dict[str, deque[Callable[[], object]]] = field(default_factory=dict)
    """By flow, the inline jobs that are to run next. Run from inside each other, a long chain would overflow."""


class Advance:
    """One move of a flow: it records what has happened, and sends the jobs whose turn that makes it."""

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

    def _work(self, first: Callable[[], None]) -> None:
        """Take this step and those that it adds. They are queued, since a deep flow would overflow the stack."""
        inline, id = runtime[_Inline].waiting, self._plan.id
        outermost = id not in inline and self._here.in_caller
        if outermost:
            inline[id] = deque()
        self._todo.append(first)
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
        """Pass an ending on to the successor, or else to the chain or the group around it."""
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
            self._end(at, failed[0])
        else:
            self._end(at, Ending("succeeded", _list_of_values(endings)))

    def _is_cancelled(self) -> bool:
        return is_cancelled(self._plan.store, self._plan.id, job=FLOW, enqueued_at=None)

    def _finish(self, ending: Ending) -> None:
        head, now = self._plan.head(), _clock.now()
        cancelled = ending.state == "cancelled" or (ending.state != "succeeded" and self._is_cancelled())
        record = records.StoredResult(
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
        """Send the job for `on_failure`, unless another member has."""
        at = self._plan.head().on_failure
        if at is None or not self._plan.claim(at, self._member):
            return
        # One member can have two callers at once: its worker parks it, just as a cancel ends it.
        with Lock(self._plan.store, f"alert:{self._plan.id}").if_free() as lock:
            if not lock:
                raise StoreError("Another process is sending the flow's on_failure; try again.")
            if not self._plan.sent(at, at + 1):
                self._send_alert(at, error)

    def _send_alert(self, at: int, error: Failure | None) -> None:
        node = self._plan.node(at)
        if not node.envelope:
            return
        alert = _due(node).replace(flow=None).versioned()
        alert = alert.replace(arguments=with_previous(alert.arguments, encoded(error)))
        dispatch = self._dispatch()
        dispatch.add(at, node, alert)
        self._send(dispatch)
        if dispatch.error:  # the flow must not end yet, since its plan holds the only copy of that job
            raise dispatch.error

    def _start(self, at: int) -> None:
        """Send the jobs with which the member at this position begins."""
        node = self._plan.node(at)
        while node.kind == "chain":
            at += 1
            node = self._plan.node(at)
        nodes = self._plan.nodes(at, node.end) if node.end > at + 1 else {at: node}
        sent = self._plan.sent(at, node.end)
        ended = self._plan.ended(at, node.end)
        cancels = Requests.of(self._plan.store)
        cancels.look()
        dispatch, pending = self._dispatch(), [at]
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
                elif at in ended and self._plan.ending(at) == Ending("discarded"):
                    # Its limit has dropped it, and what follows from that was cut short. It must not get in now.
                    self._todo.append(partial(Advance(self._plan, self._here, at).end, Ending("discarded")))
                else:
                    dispatch.add(at, node, envelope)
        self._send(dispatch)
        self._unsent = dispatch.error or self._unsent

    def _dispatch(self) -> Dispatch:
        def end(at: int, ending: Ending) -> None:
            Advance(self._plan, self._here, at).end(ending)

        def hold(at: int, job_id: str, error: Failure) -> None:
            Advance(self._plan, self._here, at).park(job_id, error)

        return Dispatch(self._plan, self._here, end=end, hold=hold)

    def _send(self, dispatch: Dispatch) -> None:
        inline = runtime[_Inline].waiting.get(self._plan.id)
        for adapter, jobs in dispatch.batches():
            if inline is None:
                dispatch.send(adapter, jobs)
            else:
                inline.append(partial(self._send_inline, dispatch, adapter, jobs))

    def _send_inline(self, dispatch: Dispatch, adapter: Adapter, jobs: Jobs) -> None:
        dispatch.send(adapter, jobs)
        if dispatch.error:  # of a member on a real broker; no message would try again
            raise dispatch.error


def show_parked(plan: Plan, error: Failure | None = None) -> None:
    """Give the flow the state that its members have: failed while any is parked, and otherwise waiting."""
    errors = {"errors": [error]} if error else {}
    shown, parked = None, any(plan.parked_jobs())
    while shown != parked:  # another process may park or retry one just now
        records.amend(plan.store, plan.id, ["waiting", "failed"], state="failed" if parked else "waiting", **errors)
        shown, parked = parked, any(plan.parked_jobs())


def failure_of(ending: Ending) -> Failure:
    if ending.error:
        return ending.error
    if ending.state == "cancelled":
        return Failure.of(JobCancelled())
    return Failure("Skip", "the job was discarded")


def encoded(failure: Failure | None) -> str:
    """Return a failure as it stands in a job's arguments."""
    if failure is None:
        return "null"
    return msgspec.json.encode({"$": "failure", "v": msgspec.structs.astuple(failure)}).decode()


def _list_of_values(endings: list[Ending]) -> str | Failure:
    """Return a group's value as it is encoded, or why it is not."""
    values = []
    for ending in endings:
        if ending.state != "succeeded":
            values.append(encoded(failure_of(ending)))
        elif isinstance(ending.value, Failure):
            return ending.value
        else:
            values.append(str(ending.value))
    text = f"[{','.join(values)}]"
    most = _MOST_VALUES * settings().max_size
    if len(text) > most:
        return Failure("SerializationError", f"A group's values are larger than {most:,} bytes; return keys.")
    return text


def _members(at: int, nodes: dict[int, Node]) -> Iterator[int]:
    """Yield the positions of a group's own members, and not those nested in them."""
    member = at + 1
    while member < nodes[at].end:
        yield member
        member = nodes[member].end


def _due(node: Node) -> Envelope:
    """Return the envelope of a job whose turn it is. A later member's delay and expiry count from now."""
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
