"""One run of a bridged task, in the process that runs it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from msgspec import structs

from unijob._adapter.base import Adapter
from unijob._adapter.bridge import Bridge, Ending
from unijob._adapter.waiting import Native
from unijob._enqueue.enqueue import try_to_send
from unijob._enqueue.routing import Routed
from unijob._execute.answer import JobFailed
from unijob._execute.deadline import Deadline
from unijob._execute.native import deliver_native
from unijob._execute.storing import park_refused, persist
from unijob._features.base import later
from unijob._features.bridge.content import as_arguments
from unijob._job.outcome import Kind, Outcome
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob._timings import timings
from unijob.errors import EnqueueError, SendRefused

T = TypeVar("T")


class RunningTask:
    """The `TaskRun` that a bridge is given, and what the run has sent."""

    def __init__(self, envelope: Envelope, adapter: Adapter, *, taken_over: bool = False) -> None:
        self.envelope = envelope
        self.attempt = envelope.attempt
        self.revived = envelope.revived
        self.redelivered = envelope.crashes > 0 or redelivered.get()
        self.taken_over = taken_over
        self.began = False
        self.in_own_code = False
        self.ending: Ending | None = None
        self.requeued_as: bytes | None = None
        self.next_run: Envelope | None = None
        """The task itself, if it has been sent again."""
        self.unsent: list[Routed] = []
        """What continues the run, and has not been confirmed."""
        self.refused: list[tuple[Envelope, Exception]] = []
        """What continues the run, and asks for something that its backend lacks."""
        self.unsendable: Failure | None = None
        """Why something that continues the run could not even become a job. The run is parked in its place."""
        self._adapter = adapter

    def call_own_code(self, function: Callable[[], T]) -> T:
        earlier, self.in_own_code = self.in_own_code, True
        try:
            return function()
        finally:
            self.in_own_code = earlier

    def run_as_job(self, native: Native, content: bytes) -> object:
        return deliver_native(self._adapter, native, lambda: content, hold=True)

    def raising_after(self, seconds: float, error: type[BaseException], function: Callable[[], T]) -> T:
        return Deadline(seconds, error=error).call(function)

    def conclude(self, outcome: Outcome) -> Outcome:
        """Make the sends that have failed, and turn the outcome that a job would have into the task's."""
        self.send_the_rest()
        if self.next_run and outcome.kind == "cancelled":
            return outcome  # its host expects another run, and has yet to hear that there is none
        if self.next_run:
            kind: Kind = "retried" if self.next_run.attempt > self.attempt and outcome.error else "postponed"
            return Outcome(kind, self.next_run, outcome.error, host_knows=True)
        if self.ending in (Ending.REQUEUED, Ending.POSTPONED):
            return Outcome("postponed", self._given_back(), outcome.error, host_knows=True)
        if self.unsendable and outcome.kind == "succeeded":
            return Outcome("parked", self.envelope, self.unsendable, host_knows=True)
        # A job that has taken the task's name has seen to its own retry, or parked itself.
        if self.ending is Ending.EXPECTED or isinstance(outcome.exception, JobFailed):
            return Outcome("discarded", self.envelope, outcome.error, host_knows=True)
        return structs.replace(outcome, host_knows=self.ending is not None, never_began=not self.began)

    def _given_back(self) -> Envelope:
        """The count makes it a new start, where the store notes those."""
        again = self.envelope.replace(run_at=None, resumptions=self.envelope.resumptions + 1)
        if self.requeued_as:
            again = again.replace(arguments=as_arguments(self.requeued_as))
        return later(again, timings.store_retry) if self.ending is Ending.POSTPONED else again

    def watch(self, function: Callable[[], T]) -> T:
        """Call `function`. What the host sends meanwhile is a part of the run."""
        token = current.set(self)
        try:
            return function()
        finally:
            current.reset(token)

    def send_the_rest(self) -> None:
        for routed in self.unsent:
            self._send_for_certain(routed)
        for envelope, error in self.refused:
            park_refused(self._adapter, envelope, SendRefused(str(error)), lambda: True)

    def _send_for_certain(self, routed: Routed) -> None:
        """It waits out an outage of any length, since the task has run, and nothing else would send this."""

        def send() -> None:
            try:
                try_to_send(routed.adapter, [routed.envelope])
            except EnqueueError as error:
                raise error.refusal or error from None

        try:
            persist(send, lambda: True)
        except SendRefused as refused:
            park_refused(self._adapter, routed.envelope, refused, lambda: True)


redelivered: ContextVar[bool] = ContextVar("unijob.redelivered", default=False)
"""What the broker says of the message, on a stock worker. That counts no crashes, but runs the task in this thread."""

current: ContextVar[RunningTask | None] = ContextVar("unijob.task", default=None)


def run_task(bridge: Bridge, content: bytes) -> object:
    """The function of every bridged job. It raises the task's own error, so that hooks see that."""
    run = current.get()
    assert run is not None
    run.began = True
    result = bridge.run(content, run)
    run.ending = result.ending
    run.requeued_as = result.content
    if result.error is not None:
        raise result.error
    return result.value
