"""What a host's own worker calls."""

from functools import partial

from unijob._adapter.base import Adapter
from unijob._config.registry import Declaration
from unijob._execute import rules
from unijob._execute.deadline import Watchdog
from unijob._execute.execute import execute
from unijob._execute.perform import run
from unijob._job.outcome import Outcome
from unijob._job.run import Stopping, never
from unijob._serialization.envelope import Envelope


def deliver(
    adapter: Adapter,
    payload: str | bytes,
    queue: str,
    *,
    crashes: int = 0,
    redelivered: bool = False,
    hold: bool = False,
    stopping: Stopping = never,
    watchdog: Watchdog | None = None,
) -> object:
    """Run one message in this thread, see to whatever follows from it, and return what the job returned.

    Acknowledge the message if this returns or raises `JobFailed`. After any other error, give it back. `crashes`
    is how often a run of this message began and never ended, where the backend counts that. Where it does not,
    `redelivered` is whether the broker says that it has handed the message out before. `hold` is for a backend
    that cannot take a message back: this then waits for the broker, however long that takes. `stopping` tells
    whether the worker has been asked to stop; until then, this waits for the broker too. `watchdog(seconds)` is a
    context manager that kills the process when its block lasts longer.
    """

    def holds() -> bool:
        return hold or (stopping is not never and not stopping())

    runner = partial(_run_unless_stopping, stopping, watchdog)
    return execute(adapter, payload, queue, runner, crashes=crashes, redelivered=redelivered, hold=holds).result()


def _run_unless_stopping(
    stopping: Stopping, watchdog: Watchdog | None, job: Declaration, envelope: Envelope, adapter: Adapter
) -> Outcome:
    """Some workers take one more message on their way out."""
    return Outcome("interrupted", envelope) if stopping() else run(job, envelope, adapter, stopping, watchdog)


def report_death(adapter: Adapter, payload: str | bytes, queue: str, *, timed_out: bool) -> None:
    """Settle a message whose process died, or was killed for its timeout. Answer the backend as for `deliver`."""

    def judge(job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
        if timed_out:
            return rules.after_kill(job, envelope, adapter)
        return rules.after_crash(envelope, "died")

    execute(adapter, payload, queue, judge, redelivered=False, starts=False).result()
