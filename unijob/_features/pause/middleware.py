"""Keeping the jobs of a paused queue from starting."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar

from unijob._adapter.base import Adapter
from unijob._features.base import best_effort, waiting_for_the_store
from unijob._features.pause import aside, control
from unijob._features.pause.pauses import Pauses
from unijob._features.view import ViewMiddleware
from unijob._job.outcome import Outcome
from unijob._middleware import Execution, Role
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import BrokerError, StoreError

_SEND_FOR = 0.5  # seconds that a job's worker spends on those behind it
_TIDY_EVERY = 3600.0

_let_through: ContextVar[Execution | None] = ContextVar("unijob.unpaused", default=None)


class Pause(ViewMiddleware[Pauses]):
    view = Pauses

    def run(self, view: Pauses, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        envelope, adapter = execution.envelope, execution.adapter
        if envelope.returned:
            execution.envelope = envelope.replace(returned=False)
        if adapter.in_caller or not (view.state.rules or view.state.aside):
            return proceed()
        if adapter.skips_paused_queues:
            if view.state.is_paused(envelope.queue):  # since its message was taken
                return Outcome.given_back(envelope, f"The queue {envelope.queue} has been paused.")
            return proceed()
        # A job that is checked again after a wait has had its turn, and must not be held up any more.
        if _let_through.get() is execution and not view.state.is_paused(envelope.queue):
            return proceed()
        if outcome := _keep_in_order(view, execution):
            return outcome
        token = _let_through.set(execution)
        try:
            return proceed()
        finally:
            _let_through.reset(token)

    def unpaused_in(self, view: Pauses, queues: Sequence[str]) -> Sequence[str]:
        return view.unpaused(queues)

    def in_worker(self, role: Role) -> AbstractContextManager[object]:
        running = ExitStack()
        running.enter_context(super().in_worker(role))
        pauses = Pauses.current()
        if role.adapter and pauses:
            sending = Periodic("Sending back paused jobs", _Sender(pauses, role.adapter).send, timings.reconnect)
            running.callback(sending.start(at_once=True).stop, 1)
        return running


def _keep_in_order(pauses: Pauses, execution: Execution) -> Outcome | None:
    """Set a job aside if its queue is paused, or if older jobs of that queue have yet to come back."""
    envelope, adapter = execution.envelope, execution.adapter
    name = aside.waitlist_of(pauses, adapter, envelope.queue)
    was_paused = pauses.state.is_paused(envelope.queue)
    try:
        state = pauses.read() if was_paused else pauses.state
        earlier = state.aside.get(name)
        is_behind = earlier and not execution.delivered.returned and earlier.precedes(envelope.due_at.timestamp())
        waits = state.is_paused(envelope.queue) or is_behind
        if waits:
            aside.set_aside(pauses, adapter, envelope)
    except StoreError as error:
        return waiting_for_the_store(execution, error) if was_paused else None
    if earlier and (waits or not earlier.caught_up_at):
        with best_effort("sent back after a pause"):
            aside.send_one_back(pauses, name, _SEND_FOR)
            if not waits:
                aside.note_return(pauses, name)
    return Outcome("blocked", envelope) if waits else None


class _Sender:
    """What a worker does in the background. It goes by the last reading, so that an idle worker asks nothing."""

    def __init__(self, pauses: Pauses, adapter: Adapter) -> None:
        self._pauses, self._adapter = pauses, adapter
        self._finishes_at = 0.0
        self._tidies_at = 0.0
        self._rests_until: dict[str, float] = {}
        """By waitlist. One that was found empty is seldom looked at, however many queues were once paused."""

    def send(self) -> None:
        state = self._pauses.state
        now = time.monotonic()
        if self._adapter.skips_paused_queues and self._pauses.known:
            if state.rules:
                control.handle_copies(self._pauses, self._adapter)
            if now >= self._finishes_at:
                control.finish_begun_copies(self._pauses.store, self._adapter)
                self._finishes_at = now + timings.lease
            if now >= self._tidies_at:
                control.forget_old_copies(self._pauses, self._adapter)
                self._tidies_at = now + _TIDY_EVERY
        self._rests_until = {
            name: until
            for name, until in self._rests_until.items()
            if until > now and name in state.aside and not state.is_paused(state.aside[name].queue)
        }
        outage = None
        for name in state.aside.keys() - self._rests_until.keys():
            try:
                if aside.send_one_back(self._pauses, name, timings.renew):
                    self._rests_until[name] = now + timings.lease
            except BrokerError as error:  # other queues may be on another backend
                outage = error
        if outage:
            raise outage
