"""Sending a host's message as a job."""

from msgspec import structs

from unijob._adapter.bridge import TaskMessage
from unijob._config.settings import settings
from unijob._enqueue.enqueue import admit, enqueue, try_to_send
from unijob._enqueue.prepared import Prepared
from unijob._features.bridge import running
from unijob._features.bridge.running import RunningTask
from unijob._features.bridge.tasks import Arguments, BridgedTasks
from unijob._serialization.parked import Failure
from unijob.errors import ConfigurationError, EnqueueError


def is_sent_natively(tasks: BridgedTasks, name: str) -> bool:
    """Whether the host can send this task to its own broker, as if there were no bridge."""
    if not settings().has_a_backend:
        raise ConfigurationError(
            "Tasks are bridged, and no backend is configured for them. Call unijob.configure(...), or set UNIJOB_URL."
        )
    run = running.current.get()
    if run and (not run.in_own_code or name == run.envelope.job):
        return False  # it may continue the run, so it has to be watched on a native route too
    return tasks.for_sending(name).is_all_native


def send_task(tasks: BridgedTasks, message: TaskMessage, arguments: Arguments) -> None:
    """Send it to the backend on its route. `arguments` are for the functions of its overrides."""
    try:
        prepared = tasks.for_sending(message.name).prepare(message, arguments)
    except Exception as error:
        note_unsendable(error)
        raise
    run = running.current.get()
    if run and not run.next_run and (prepared.id, message.name) == (run.envelope.id, run.envelope.job):
        _note_next_run(run, prepared)
    elif run and not run.in_own_code:
        _send_or_keep(run, prepared)
    else:
        enqueue(prepared)


def note_unsendable(error: Exception) -> None:
    """Keep a run from succeeding if what continues it cannot be sent, since its host may swallow that error."""
    run = running.current.get()
    if run and not run.in_own_code:
        cause = Failure.of(error)
        run.unsendable = structs.replace(
            cause, message=f"it has run, but what follows it was not sent: {cause.message}"
        )


def _note_next_run(run: RunningTask, prepared: Prepared) -> None:
    """A task that sends itself again is retried as a job is: once its run has ended, and before the ack."""
    if routed := admit(prepared):
        earlier = run.envelope
        # The count tells this message from the last, where the attempt stays the same.
        run.next_run = routed.envelope.replace(enqueued_at=earlier.enqueued_at, resumptions=earlier.resumptions + 1)


def _send_or_keep(run: RunningTask, prepared: Prepared) -> None:
    """The host's code would swallow an error here, and the chain or the chord would stand still for ever."""
    try:
        routed = admit(prepared)
    except Exception as error:  # a hook may raise anything
        run.refused.append((prepared.envelope(), error))
        return
    if routed is None:
        return
    if run.unsent:  # it would wait out the same outage, or overtake one that has to be sent first
        run.unsent.append(routed)
        return
    try:
        try_to_send(routed.adapter, [routed.envelope])
    except EnqueueError:
        run.unsent.append(routed)
