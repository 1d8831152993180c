"""Running a bridged message with `Huey.execute`, and telling Huey of the ends that it misses."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any, NoReturn

from huey import Huey, signals
from huey.exceptions import HueyException

from unijob.adapter import MAX_CRASHES, Ending, Failure, Stop, TaskResult, TaskRun, job_names
from unijob.errors import JobCrashed
from unijob_huey import compat, native, stored
from unijob_huey.stored import StoredTask


def task_in(huey: Huey, whole: StoredTask, *, revived: bool = False) -> Any:
    """Read the message with the host's serializer, and give its times in this process's zone."""
    task = _deserialize(huey, whole.data)
    task.eta = whole.due and stored.naive(huey, whole.due)
    task.expires_resolved = whole.expires and stored.naive(huey, whole.expires)
    if revived:
        task.retries, task.retry_delay = whole.retries, whole.retry_delay
        task.eta = task.expires = task.expires_resolved = None
        for link in links_of(task):
            huey.delete(link.id)  # its error, which a run that returns None would leave there
    return task


def _deserialize(huey: Huey, data: bytes) -> Any:
    try:
        return huey.deserialize_task(data)
    except HueyException:  # the message may name a task that has been removed for a job
        for name in job_names():
            if not compat.task_class(huey, name):
                native.stand_in(huey, name, lambda task: None)
    return huey.deserialize_task(data)


def links_of(task: Any) -> Iterator[Any]:
    """Give the task, and then the rest of its pipeline."""
    while task is not None:
        yield task
        task = task.on_complete


def note_the_end(task: Any, value: object, error: BaseException | None) -> None:
    """This is a `post_execute` hook. `Huey.execute` does not say how a task has ended."""
    if hasattr(task, "unijob_run"):
        task.unijob_end = value, error


def run(huey: Huey, whole: StoredTask, task_run: TaskRun) -> TaskResult:
    task = task_in(huey, whole, revived=task_run.revived)
    task.unijob_run = whole, task_run.attempt
    if task.eta:  # unijob has waited, by its own clock
        task.eta = min(task.eta, stored.naive(huey, datetime.now(UTC)))
    body = task.execute
    if task_run.taken_over:
        task.retries = 0  # the job has rules of its own
        body = partial(task_run.run_as_job, native.call_in(compat.name_of(huey, task), task), whole.dumps())
    elif getattr(task, "timeout", None):
        body = partial(task_run.raising_after, task.timeout, compat.TaskTimeout, body)
    began = False

    def execute() -> object:
        nonlocal began
        began = True
        return task_run.call_own_code(body)

    task.execute = execute
    try:
        huey.execute(task)
    except Exception as error:
        if began:
            raise
        return TaskResult(Ending.POSTPONED, error=error)  # Huey could not look its revocations up
    finally:
        del task.execute  # a cycle, which would keep the arguments in memory
    if hasattr(task, "unijob_end"):
        return _result(*task.unijob_end)
    if began:  # Huey has swallowed a KeyboardInterrupt, and sent its signal for that
        return TaskResult(Ending.FAILED, error=JobCrashed("it was interrupted, and a Huey task never starts twice"))
    return TaskResult(Ending.EXPECTED)  # it is revoked or expired, or a pre_execute hook has cancelled it


def _result(value: object, error: BaseException | None) -> TaskResult:
    if error is None:
        return TaskResult(Ending.SUCCEEDED, value)
    return TaskResult(Ending.EXPECTED if isinstance(error, compat.EXPECTED_ERRORS) else Ending.FAILED, error=error)


def tell(huey: Huey, whole: StoredTask, stop: Stop, error: Failure | None) -> None:
    try:
        task = task_in(huey, whole)
    except Exception:  # Huey's consumer only logs a message that it cannot read
        return
    if stop in (Stop.EXPIRED, Stop.REVOKED, Stop.TERMINATED):
        compat.emit(huey, signals.SIGNAL_EXPIRED if stop is Stop.EXPIRED else signals.SIGNAL_REVOKED, task)
        compat.skip_in_its_chord(huey, task)
        return
    if stop is Stop.KILLED and _is_sent_again_by_a_handler(huey, task, whole):
        return

    def fail() -> NoReturn:
        raise (compat.TaskTimeout if stop is Stop.TIMED_OUT else HueyException)(str(error))

    # Huey's own code then stores the error, sends the signal and the error handler, and counts the chord.
    task.execute, task.retries = fail, 0
    compat.execute_unchecked(huey, task)


def _is_sent_again_by_a_handler(huey: Huey, task: Any, whole: StoredTask) -> bool:
    """Huey's guide has a handler that enqueues interrupted tasks. One that kills its process still has to end."""
    whole.interruptions += 1
    if whole.interruptions >= MAX_CRASHES:
        return False
    task.unijob_run = whole, whole.interruptions
    compat.emit(huey, signals.SIGNAL_INTERRUPTED, task)
    return hasattr(task, "unijob_resent")
