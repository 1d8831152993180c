"""Keeping the jobs of a paused queue from starting."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

from unijob._adapter.base import Adapter
from unijob._features.base import best_effort, waiting_for_the_store
from unijob._features.pause import aside, control
from unijob._features.pause.pauses import Pauses
from unijob._job.outcome import Outcome
from unijob._middleware import Execution, Middleware, Role
from unijob._threads import Periodic
from unijob._timings import timings
from unijob.errors import StoreError

_SEND_FOR = 0.5  # seconds that a job's worker spends on those behind it


class Pause(Middleware):
    envelope_field = "id"  # any queue can be paused

    def around_run(self, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        envelope, adapter = execution.envelope, execution.adapter
        if envelope.returned:
            execution.envelope = envelope.replace(returned=False)
        if adapter.skips_paused_queues or adapter.in_caller or not (pauses := Pauses.current()):
            return proceed()
        pauses.look()
        if not (pauses.state.rules or pauses.state.aside):
            return proceed()
        name, was_paused = aside.waitlist_of(pauses, adapter, envelope.queue), pauses.state.is_paused(envelope.queue)
        try:
            state = pauses.read() if was_paused else pauses.state
            earlier = state.aside.get(name)
            behind = earlier and not envelope.returned and earlier.precedes(envelope.due_at.timestamp())
            if waits := bool(state.is_paused(envelope.queue) or behind):
                aside.set_aside(pauses, adapter, envelope)
        except StoreError as error:
            return waiting_for_the_store(execution, error) if was_paused else proceed()
        if earlier and (waits or not earlier.caught_up_at):
            with best_effort("sent back after a pause"):
                aside.send_back(pauses, _SEND_FOR)
                if not waits:
                    aside.note_return(pauses, name)
        return Outcome("blocked", envelope) if waits else proceed()

    def unpaused(self, queues: Sequence[str]) -> Sequence[str]:
        if not (pauses := Pauses.current()):
            return queues
        pauses.look()
        return pauses.unpaused(queues)

    def in_worker(self, role: Role) -> AbstractContextManager[object]:
        running = ExitStack()
        if role.adapter and (pauses := Pauses.current()):
            if role.stock:
                running.callback(pauses.keep_looking().stop, 1)
            sending = Periodic("Sending back paused jobs", partial(_send_back, pauses, role.adapter), timings.reconnect)
            running.callback(sending.start(at_once=True).stop, 1)
        return running


def _send_back(pauses: Pauses, adapter: Adapter) -> None:
    if pauses.state.rules and adapter.skips_paused_queues:
        control.handle_copies(pauses, adapter)
    if pauses.state.aside:  # by the last look, so that an idle worker does not ask
        pauses.look()
        aside.send_back(pauses, timings.lease)
