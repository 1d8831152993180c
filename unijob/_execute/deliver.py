"""What a host's own worker calls."""

import logging
import time
from datetime import timedelta
from functools import partial

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config.registry import Declaration
from unijob._execute import rules
from unijob._execute.deadline import Watchdog
from unijob._execute.execute import Runner, execute
from unijob._execute.perform import run
from unijob._execute.programs import Programs, kill_programs_of
from unijob._hooks import monitors
from unijob._hooks.flushing import flush_soon
from unijob._job.outcome import Outcome
from unijob._job.run import Stopping, never
from unijob._serialization.envelope import Envelope
from unijob._timings import timings
from unijob.errors import BrokerError

log = logging.getLogger("unijob")

_LONGEST_WAIT = 300  # in pauses after a failed request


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
    that cannot take a message back: this then waits for the broker, however long that takes, and after any other
    error sends the message again. `stopping` tells whether the worker has been asked to stop; until then, this waits
    for the broker too. `watchdog(seconds)` is a context manager that kills the process when its block lasts longer.
    """

    def holds() -> bool:
        return hold or (stopping is not never and not stopping())

    # Some workers take one more message on their way out. It passes no middleware, so it takes no slot.
    starts = not stopping()
    runner: Runner = partial(_run_here, stopping, watchdog) if starts else _hand_back
    try:
        answer = execute(
            adapter, payload, queue, runner, crashes=crashes, redelivered=redelivered, hold=holds, starts=starts
        )
    except Exception:
        if not hold:
            raise
        log.exception("Delivering a message on the queue %s failed. It is sent again.", queue)
        _send_again_later(adapter, Envelope.loads(payload), crashes)
        return None
    return answer.result()


def _send_again_later(adapter: Adapter, envelope: Envelope, crashes: int) -> None:
    """Do what another backend does with a message that is given back. It counts as a crash, so it cannot go on."""
    crashes += envelope.crashes + 1
    wait = timedelta(seconds=timings.reconnect * min(crashes**2, _LONGEST_WAIT))
    while True:
        try:
            adapter.resend([envelope.replace(crashes=crashes, run_at=_clock.now() + wait)])
            return
        except BrokerError as error:
            log.warning("Sending a message again failed, and is tried again. %s", error)
            time.sleep(timings.reconnect)


def _run_here(
    stopping: Stopping, watchdog: Watchdog | None, job: Declaration, envelope: Envelope, adapter: Adapter
) -> Outcome:
    """A job that has passed its middleware runs even if a stop has come since, as it now counts as begun."""
    monitors.name_the_span(job.name)
    programs = Programs(envelope.id)

    def on_timeout() -> None:
        programs.note_timeout()
        if watchdog:  # which kills this process unless the job stops
            flush_soon()

    with programs:
        return run(job, envelope, adapter, stopping, watchdog, on_timeout)


def _hand_back(job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
    return Outcome("interrupted", envelope, never_began=True)


def report_death(adapter: Adapter, payload: str | bytes, queue: str, *, timed_out: bool) -> None:
    """Settle a message whose process died, or was killed for its timeout. Answer the backend as for `deliver`."""

    def judge(job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
        kill_programs_of(envelope.id)
        if timed_out:
            return rules.after_kill(job, envelope, adapter)
        return rules.after_crash(envelope, "died")

    execute(adapter, payload, queue, judge, redelivered=False, starts=False).result()
