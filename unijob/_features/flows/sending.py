"""Sending a flow's jobs when their turn has come, so that one which is refused harms no other."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.bulk import batches
from unijob._enqueue.enqueue import try_to_send
from unijob._enqueue.routing import route
from unijob._features.flows.plan import Ending, Node, Plan
from unijob._hooks.events import emit
from unijob._job.options import DEFAULT_BACKEND
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob.errors import EnqueueError, SendRefused

log = logging.getLogger("unijob")

Jobs = dict[int, Envelope]
"""Jobs by their position in the plan."""


class Dispatch:
    """The jobs that one step of a flow sends."""

    def __init__(
        self,
        plan: Plan,
        here: Adapter,
        *,
        end: Callable[[int, Ending], None],
        hold: Callable[[int, str, Failure], None],
    ) -> None:
        """`end` tells the flow of a job that has ended without being sent, and `hold` of one that was parked."""
        self._plan, self._here, self._end, self._hold = plan, here, end, hold
        self._by_backend: dict[Adapter, Jobs] = defaultdict(dict)
        self._down: set[Adapter] = set()
        self.error: EnqueueError | None = None
        """Why some job was passed over, and has to be tried again later."""

    def add(self, at: int, node: Node, envelope: Envelope) -> None:
        adapter, envelope = self._route(node, envelope)
        self._by_backend[adapter][at] = envelope

    def batches(self) -> Iterator[tuple[Adapter, Jobs]]:
        """Yield what to pass to `send`. The rest for a backend that has turned out to be down is left out."""
        for adapter, jobs in self._by_backend.items():
            positions = {envelope.id: at for at, envelope in jobs.items()}
            for batch in batches(jobs.values(), adapter.batch_size):
                if adapter in self._down:
                    break
                yield adapter, {positions[envelope.id]: envelope for envelope in batch}

    def send(self, adapter: Adapter, jobs: Jobs) -> None:
        while jobs:
            try:
                accepted = try_to_send(adapter, list(jobs.values()))
            except EnqueueError as error:
                if adapter.in_caller:  # it is the job's own error
                    raise
                jobs = self._after_failure(adapter, jobs, error)
            else:
                self._after_success(adapter, jobs, {envelope.id for envelope in accepted})
                return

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

    def _after_success(self, adapter: Adapter, jobs: Jobs, accepted: set[str]) -> None:
        if not adapter.in_caller:
            self._plan.note_sent(at for at, envelope in jobs.items() if envelope.id in accepted)
        for at, envelope in jobs.items():
            if envelope.id not in accepted:  # its limit has dropped it
                if envelope.flow:
                    self._end(at, Ending("discarded"))
                self._plan.note_sent([at])

    def _after_failure(self, adapter: Adapter, jobs: Jobs, error: EnqueueError) -> Jobs:
        """Return the jobs that are still to be tried now."""
        self._plan.note_sent(at for at, envelope in jobs.items() if envelope.id in error.confirmed)
        left = {at: envelope for at, envelope in jobs.items() if envelope.id not in error.confirmed}
        refusal = error.refusal
        refused = [at for at, envelope in left.items() if refusal and envelope.id in refusal.refused]
        if not (refusal and refused):
            self._down.add(adapter)
            self.error = error
            return {}
        for at in refused:
            envelope = left.pop(at)
            if refusal.for_good:
                self._park(adapter, at, envelope, refusal)
            else:
                self.error = error
        return left

    def _park(self, adapter: Adapter, at: int, envelope: Envelope, refusal: SendRefused) -> None:
        """The job fails as if it had run."""
        failure = Failure.of(refusal.with_traceback(None))
        is_member = bool(envelope.flow)  # which `on_failure` is not
        if is_member:
            envelope = self._plan.as_parked(envelope, at)
        adapter.park(settings().keys.park(envelope, failure))
        emit("parked", envelope, failure)
        if envelope.flow:
            self._hold(at, envelope.id, failure)
        elif is_member:
            self._end(at, Ending("failed", error=failure))
        self._plan.note_sent([at])


def planned_backend(node: Node) -> Adapter | None:
    """Return where a job's route led when its flow was enqueued, unless that backend is no longer configured."""
    name = node.backend or DEFAULT_BACKEND
    return settings().named(name) if name in settings().names else None
