"""One run of a job, in this thread."""

from contextvars import copy_context
from inspect import iscoroutine

from unijob._config.registry import Declaration
from unijob._run import rules
from unijob._run.current import Run, Stopping, never, running
from unijob._run.deadline import GREEN_FIX, Deadline, deadlines, timeout_level
from unijob._run.outcome import Outcome
from unijob._run.progress import Progress, in_progress
from unijob._seam.base import Adapter
from unijob._send.refusal import refusal
from unijob._wire.envelope import Envelope
from unijob._wire.parked import Failure


def run(job: Declaration, envelope: Envelope, adapter: Adapter, stopping: Stopping = never) -> Outcome:
    if stopping():  # some workers take one more message on their way out
        return Outcome("again", envelope)
    return attempt(job, envelope, adapter, stopping)[0]


def attempt(
    job: Declaration, envelope: Envelope, adapter: Adapter, stopping: Stopping
) -> tuple[Outcome, BaseException | None]:
    """Run the job. Returns the outcome, and the error that the run ended with."""
    timeout = envelope.timeout
    if timeout and not timeout_level():  # only here can it be known
        if "timeout" not in job.options.optional:
            refused = refusal("timeout", job.name, adapter, GREEN_FIX)
            return Outcome("parked", envelope, Failure.of(refused)), refused
        timeout = None
    progress = Progress(job, envelope, stopping)
    try:
        _perform(job, envelope, Deadline(timeout.total_seconds()) if timeout else None, progress)
    except BaseException as error:
        return rules.after_run(job, progress, error, adapter), error
    return rules.after_run(job, progress, None, adapter), None


def _perform(job: Declaration, envelope: Envelope, deadline: Deadline | None, progress: Progress) -> None:
    """Load the arguments and call the function, within the deadline. What it sets in its context stays there."""

    def call() -> object:
        args, kwargs = job.codec.decode(envelope.arguments)
        return job.function(*args, **kwargs)

    def in_own_context() -> None:
        running.set(
            Run(
                id=envelope.id,
                name=job.name,
                queue=envelope.queue,
                priority=envelope.priority,
                attempt=envelope.attempt,
                enqueued_at=envelope.enqueued_at,
                _stopping=progress.stopping,
            )
        )
        in_progress.set(progress)
        if deadline:
            deadlines.set((*deadlines.get(), deadline))
        result = deadline.call(call) if deadline else call()
        if iscoroutine(result):
            from unijob._run.coroutines import complete

            complete(result, deadline)

    copy_context().run(in_own_context)
