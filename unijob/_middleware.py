"""The one way in which a feature joins the sending and the running of a job. It is private.

Hooks cannot serve: a slot is taken before a job counts as started, and held outside its process; a result is written
before the retry is sent; and a job is admitted at its commit, not at the call.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from unijob._adapter.base import Adapter
from unijob._config.registry import Declaration
from unijob._job.options import Options
from unijob._job.outcome import Outcome
from unijob._job.run import Report
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.store.base import Store


@dataclass(slots=True)
class Batch:
    """Envelopes on their way to one backend. A middleware may drop some."""

    adapter: Adapter
    envelopes: Sequence[Envelope]
    store_is_down: bool = False
    """It is not asked again, so that a send still ends in time."""
    dropped: tuple[Envelope, ...] = ()

    def drop(self, envelope: Envelope) -> None:
        self.envelopes = [each for each in self.envelopes if each is not envelope]
        self.dropped += (envelope,)


@dataclass(slots=True)
class Execution:
    """One delivery of a job."""

    job: Declaration
    delivered: Envelope
    envelope: Envelope
    """The one that runs. A middleware may replace it before it proceeds."""
    adapter: Adapter
    store: Store | None
    follow_ups: list[Envelope] = field(default_factory=list)
    """Messages to send, with the same care as a retry, before this one is acknowledged."""
    started: bool = False
    redelivered: bool | None = None
    """Whether the broker has handed this message out before. It is None where every cut-off run is counted anyway."""


@dataclass
class Serving:
    """What a worker does, as far as its adapter knows."""

    queues: Sequence[str] | None = None
    slots: int | None = None


@dataclass(frozen=True)
class Role:
    """The process in whose background the features work. Without an adapter, it is only a scheduler."""

    adapter: Adapter | None = None
    serving: Serving = field(default_factory=Serving)
    once: bool = False
    """Whether it exits when nothing is due."""
    stock: bool = False
    """Whether it is a host's own worker."""


Handler = Callable[[Envelope, Adapter], None]


class Middleware:
    option: str | None = None
    """The option that it provides. It is called only for the jobs that have it."""

    always = False
    """Whether it stands around every run, wherever there is a store."""

    checks_start = False
    """Whether its `around_run` only decides if the job may start now, and so can be asked again after a wait."""

    control_messages: Mapping[str, Handler] = {}
    """Its messages to workers, by name. No hook sees them, and after a `BrokerError` a handler is called again."""

    def applies_to(self, envelope: Envelope) -> bool:
        """Whether it stands around this run even if the job lacks its option."""
        return False

    def refusal(self, job: Declaration, adapter: Adapter) -> Exception | None:
        """Why its option cannot be honoured on that backend."""
        return None

    def fields(self, job: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """What it adds to the envelope of a call."""
        return {}

    def around_send(self, batch: Batch, proceed: Callable[[], None]) -> None:
        """Stands around a job's first send. The batch may also hold jobs that lack its option."""
        proceed()

    def around_run(self, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        """Stands around a run, or gives an outcome in its place."""
        return proceed()

    def before_start(self, execution: Execution) -> None:
        """Hears that every middleware has let the job through, and that its run begins now."""

    def progress_writer(self, job: Declaration, envelope: Envelope) -> Callable[[Report], None] | None:
        """What stores the reports of a run. It is asked for, and called, in the job's own process."""
        return None

    def amend(self, execution: Execution, outcome: Outcome) -> Outcome:
        """May change any outcome, also one without a run. Here and in `after_run`, the innermost is first."""
        return outcome

    def after_run(self, execution: Execution, outcome: Outcome) -> None:
        """Hears of every outcome before it is stored, also of one without a run."""

    def after_store(self, execution: Execution, outcome: Outcome) -> None:
        """Hears that an outcome is safe, with its follow-ups. The message is about to be acknowledged."""

    def before_retry(self, envelope: Envelope) -> None:
        """A parked job is about to be sent again, by a command that may not have loaded it."""

    def before_discard(self, parked: Parked, adapter: Adapter, *, cancelled: bool) -> None:
        """The same for one that is about to be deleted."""

    def unpaused(self, queues: Sequence[str]) -> Sequence[str]:
        """Those that a worker may take jobs from."""
        return queues

    def why_not_ready(self) -> str | None:
        """Why this worker may start no job yet, as a sentence. It does not wait for the store."""
        return None

    def in_worker(self, role: Role) -> AbstractContextManager[object]:
        """Stands around the life of a worker."""
        return nullcontext()

    def in_job_process(self) -> AbstractContextManager[object]:
        """Stands around the life of a process that runs jobs."""
        return nullcontext()


@dataclass
class Installed:
    """The first is outermost."""

    middleware: list[Middleware] = field(default_factory=list)


def installed() -> list[Middleware]:
    return runtime[Installed].middleware


def middleware_for(options: Options) -> Sequence[Middleware]:
    if not options.features:  # as for most jobs, which this spares the loop
        return ()
    return [each for each in installed() if each.option in options.features]


class Stack:
    """The middleware of one run, the innermost first. Each step has only those that do something at it."""

    def __init__(self, inside_out: Sequence[Middleware]) -> None:
        self.around_run = [each for each in inside_out if type(each).around_run is not Middleware.around_run]
        self.before_start = [each for each in inside_out if type(each).before_start is not Middleware.before_start]
        self.amend = [each for each in inside_out if type(each).amend is not Middleware.amend]
        self.after_run = [each for each in inside_out if type(each).after_run is not Middleware.after_run]
        self.after_store = [each for each in inside_out if type(each).after_store is not Middleware.after_store]


def stack_for(execution: Execution) -> Stack:
    """Few jobs differ in their middleware, so each stack is built once."""
    everything = tuple(installed())
    applying = [each for each in _going_by_the_envelope(everything) if each.applies_to(execution.envelope)]
    return _stack(everything, execution.job.options.features, execution.store is not None, *applying)


@lru_cache(1)
def _going_by_the_envelope(everything: tuple[Middleware, ...]) -> list[Middleware]:
    return [each for each in everything if type(each).applies_to is not Middleware.applies_to]


@lru_cache(256)
def _stack(
    everything: tuple[Middleware, ...], features: frozenset[str], has_a_store: bool, *applying: Middleware
) -> Stack:
    chosen = [
        each for each in everything if (each.always and has_a_store) or each.option in features or each in applying
    ]
    return Stack(chosen[::-1])


def check_again(execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
    """Proceed unless the job has been paused, cancelled or the like while it waited."""
    for middleware in stack_for(execution).around_run:
        if middleware.checks_start:
            proceed = partial(middleware.around_run, execution, proceed)
    return proceed()


def handler_for(envelope: Envelope) -> Handler | None:
    """Return the handler if this is a control message. Those follow no route."""
    if not envelope.job.startswith("unijob."):
        return None
    for middleware in installed():
        if handler := middleware.control_messages.get(envelope.job):
            return handler
    return None


def why_not_ready() -> str | None:
    for middleware in installed():
        if reason := middleware.why_not_ready():
            return reason
    return None


def start_in_worker(role: Role) -> ExitStack:
    """Start what the features do in the background. Close the result to stop it."""
    with ExitStack() as running:
        for middleware in installed():
            running.enter_context(middleware.in_worker(role))
        return running.pop_all()
