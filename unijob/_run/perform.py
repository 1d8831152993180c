"""One run of a job, in this thread."""

from contextvars import copy_context
from inspect import iscoroutine

from unijob._config.registry import Declaration
from unijob._run import rules
from unijob._run.current import Run, running
from unijob._run.deadline import GREEN_FIX, Deadline, deadlines, timeout_level
from unijob._run.outcome import Outcome
from unijob._seam.base import Adapter
from unijob._send.refusal import refusal
from unijob._wire.envelope import Envelope
from unijob._wire.parked import Failure


def run(job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
    to_run = envelope
    if envelope.timeout and not timeout_level():  # only here can it be known
        if "timeout" not in job.options.optional:
            return Outcome("parked", envelope, Failure.of(refusal("timeout", job.name, adapter, GREEN_FIX)))
        to_run = envelope.replace(timeout=None)
    try:
        perform(job, to_run)
    except KeyboardInterrupt:  # how Huey's worker cuts a job off
        return rules.after_crash(envelope, "was interrupted")
    except BaseException as error:
        return rules.after_error(job, envelope, error, adapter)
    return Outcome("succeeded", envelope)


def perform(job: Declaration, envelope: Envelope) -> None:
    """Load the arguments and call the function, within the timeout. What it sets in its context stays there."""
    deadline = Deadline(envelope.timeout.total_seconds()) if envelope.timeout else None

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
            )
        )
        if deadline:
            deadlines.set((*deadlines.get(), deadline))
        result = deadline.call(call) if deadline else call()
        if iscoroutine(result):
            from unijob._run.coroutines import complete

            complete(result, deadline)

    copy_context().run(in_own_context)
