"""`unijob.chain` and `unijob.group`."""

from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from typing import Literal, TypeAlias

from unijob import _clock
from unijob._clock import Duration
from unijob._config.settings import settings
from unijob._enqueue import transactions
from unijob._enqueue.aenqueue import to_thread
from unijob._enqueue.enqueue import admit, send
from unijob._enqueue.prepared import Prepared
from unijob._enqueue.routing import Routed
from unijob._features.base import control_message, store_for
from unijob._features.flows.plan import FLOW, Draft, Head, Node, member_id, new_flow_id
from unijob._features.flows.starting import without_draft
from unijob._hooks.events import emit
from unijob._job import checks, options
from unijob._job.options import DEFAULT_BACKEND
from unijob._serialization.envelope import DEFAULT_QUEUE, Envelope
from unijob.errors import InvalidArguments, InvalidOption, UnsupportedOption

Member: TypeAlias = "Prepared | Flow"

_DEEPEST = 100
_LARGEST = 1_000_000
_RESULT_KEPT = timedelta(days=1)


class Flow:
    """Jobs that run one after another, or side by side. Each time it is enqueued, it is a new flow."""

    def __init__(self, kind: Literal["chain", "group"], given: tuple[object, ...], allow_failure: bool) -> None:
        self._kind, self._allow_failure = kind, allow_failure
        self._members: list[Member] = []
        self._depth = self._size = 1
        members: Iterable[object] = given
        if len(given) == 1 and isinstance(given[0], Iterable):  # a list or a generator of them
            members = given[0]
        for member in members:
            if not isinstance(member, Prepared | Flow):
                raise InvalidArguments(
                    f"A {kind} takes job.prepare(...), chains and groups, and was given a {type(member).__name__}."
                )
            self._members.append(member)
            if isinstance(member, Flow):
                self._depth = max(self._depth, 1 + member._depth)
                self._size += member._size
            else:
                self._size += 1
            if self._depth > _DEEPEST or self._size > _LARGEST:
                raise InvalidArguments(f"A flow has at most {_LARGEST:,} members, and is {_DEEPEST} levels deep.")

    def enqueue(self, *, on_failure: Prepared | None = None, keep_result: Duration | None = None) -> Envelope:
        """Store the flow, and start it. Its `id` is for `unijob.result` and `unijob.cancel`.

        `on_failure` is enqueued once if a member ends without success; there, `unijob.PREVIOUS` is that `Failure`.
        The flow's result is kept for a day unless `keep_result` is given.
        """
        start, waits = _Drafting(self, on_failure, keep_result).first_message()
        if not _defer(start, waits):
            send(start.adapter, [start.envelope])
        return without_draft(start.envelope)

    async def aenqueue(self, *, on_failure: Prepared | None = None, keep_result: Duration | None = None) -> Envelope:
        """`enqueue`, without blocking the event loop."""
        start, waits = await to_thread(lambda: _Drafting(self, on_failure, keep_result).first_message())
        if not _defer(start, waits):
            await to_thread(partial(send, start.adapter, [start.envelope]))
        return without_draft(start.envelope)

    def __repr__(self) -> str:
        return f"<unijob {self._kind} of {len(self._members)}>"


def chain(*members: "Member | Iterable[Member]") -> Flow:
    """Run each member once the one before has succeeded. `unijob.PREVIOUS` in its arguments is that one's value.

    unijob.chain(fetch.prepare(url), store.prepare(unijob.PREVIOUS)).enqueue()
    """
    flow = Flow("chain", members, False)
    if not flow._members:
        raise InvalidArguments("A chain needs at least one member.")
    return flow


def group(*members: "Member | Iterable[Member]", allow_failure: bool = False) -> Flow:
    """Run the members side by side. Its value is the list of theirs, in order.

        unijob.chain(unijob.group(fetch.prepare(url) for url in urls), merge.prepare(unijob.PREVIOUS)).enqueue()

    With `allow_failure`, a member that ends without success has a `unijob.Failure` in its place, and stops nothing.
    """
    return Flow("group", members, checks.flag("allow_failure", allow_failure))


def _defer(start: Routed, waits: set[bool]) -> bool:
    """Leave the flow to the commit, and return whether that is so. `waits` has each first job's `after_commit`."""
    if True not in waits:
        return False
    open_now = transactions.open_transactions()
    if not open_now:
        return False
    if False in waits:
        raise InvalidOption("A flow starts as a whole; give all its first jobs the same after_commit.")
    transactions.defer(start, open_now)
    return True


class _Drafting:
    """This admits a flow's jobs, and numbers its members."""

    def __init__(self, flow: Flow, on_failure: Prepared | None, keep_result: Duration | None) -> None:
        if not isinstance(on_failure, Prepared | None):
            raise InvalidArguments(f"on_failure takes job.prepare(...), and was given a {type(on_failure).__name__}.")
        self._kept = options.read({"keep_result": keep_result}, "A flow")["keep_result"] or _RESULT_KEPT
        self._id, self._flow, self._on_failure = new_flow_id(), flow, on_failure
        self._nodes: list[Node] = []
        self._jobs: list[Routed] = []
        self._waits: set[bool] = set()

    def first_message(self) -> tuple[Routed, set[bool]]:
        """One message starts the flow, so that it is accepted whole or not at all. It carries the draft to its send."""
        try:
            self._add(self._flow, Node(kind="job"))
            on_failure = len(self._nodes) if self._on_failure else None
            if self._on_failure:
                self._add(self._on_failure, Node(kind="job", previous=0))
            first = self._jobs[0] if self._jobs else None
            adapter = first.adapter if first else settings().adapter
            if not all(map(store_for, {adapter, *(job.adapter for job in self._jobs)})):
                why = f"{adapter.name} has no delays." if settings().opened_store else settings().why_no_store()
                raise UnsupportedOption(f"A flow needs a store, and delays. {why}")
        except Exception:
            for job in self._jobs:
                emit("enqueue_failed", job.envelope)
            raise
        for job in self._jobs:
            emit("planned", job.envelope)
        head = Head(_clock.now(), self._kept, sorted({job.envelope.job for job in self._jobs}), on_failure)
        queue = first.envelope.queue if first else DEFAULT_QUEUE
        message = control_message(FLOW, adapter, queue, 0, ([Draft(head, self._nodes)], {}))
        message = message.replace(id=self._id, flow=f"{self._id}:0").versioned()
        return Routed(adapter, message, first.backend if first else DEFAULT_BACKEND), self._waits or {True}

    def _add(self, member: Member, node: Node) -> None:
        at = len(self._nodes)
        self._nodes.append(node)
        if isinstance(member, Prepared):
            self._add_job(member, node, at)
        else:
            node.kind, node.allow_failure = member._kind, member._allow_failure
            before = None
            for each in member._members:
                inner = Node(kind="job", parent=at, in_group=node.kind == "group", previous=node.previous)
                inner.tolerated = node.tolerated or node.allow_failure
                if before is not None and node.kind == "chain":
                    inner.previous, self._nodes[before].next = before, len(self._nodes)
                before = len(self._nodes)
                self._add(each, inner)
        node.end = len(self._nodes)

    def _add_job(self, prepared: Prepared, node: Node, at: int) -> None:
        name, limit = prepared.job.name, prepared.job.options.limit
        if prepared.takes_previous and node.previous is None:
            raise InvalidArguments(f"{name} takes unijob.PREVIOUS, but nothing comes before it in its chain.")
        if prepared.job.options.debounce:
            raise UnsupportedOption(f"{name}: a flow cannot wait for a debounced job; let a member enqueue it.")
        if prepared.takes_previous and limit and limit.key and limit.on_conflict == "discard":
            raise UnsupportedOption(
                f"{name}: on_conflict='discard' needs its key as the job is sent, and unijob.PREVIOUS has no value "
                "then; let a member enqueue it."
            )
        fields = prepared.fields | {"flow": f"{self._id}:{at}"}
        job = admit(prepared.replace(id=member_id(self._id, at), fields=fields))
        if not job:
            return  # a hook has skipped it, and it counts as discarded
        self._jobs.append(job)
        node.envelope = job.envelope.dumps()
        node.backend = "" if job.backend == DEFAULT_BACKEND else job.backend
        if node.previous is None:
            self._waits.add(prepared.after_commit)
        else:
            node.wait = prepared.wait
            node.expires = prepared.expires if isinstance(prepared.expires, timedelta) else None
