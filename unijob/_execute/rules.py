"""The policy: which outcome follows from each way that a delivery can end."""

from datetime import timedelta

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config.registry import Declaration, ambiguity
from unijob._config.settings import settings
from unijob._enqueue.refusal import can_use_queue, refusal
from unijob._execute.deadline import CLEAN_UP_TIME
from unijob._execute.step_log import StepLog
from unijob._job.outcome import Outcome
from unijob._job.run import Later
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob.errors import JobCrashed, JobTimeout, Skip, StepError, UnknownJob, UnsupportedOption

MAX_CRASHES = 5

RUNS_WITHOUT_WAITING = 5
"""Where nothing can wait, this ends a job that would otherwise run again without end."""

_UNKNOWN_PATIENCE = timedelta(minutes=30)
_UNKNOWN_WAITS = timedelta(seconds=2), timedelta(seconds=55)  # the longest leaves room for lateness within a minute


def before_run(job: Declaration | None, envelope: Envelope, adapter: Adapter) -> Outcome | None:
    """Return the outcome of a job that is not to start, or None for one that is."""
    if job is None:
        return when_unknown(envelope, adapter)
    if job.ambiguous and not adapter.in_process:
        return Outcome.of("parked", envelope, ambiguity(job))
    return too_many_crashes(envelope)


def after_run(
    job: Declaration, progress: StepLog, adapter: Adapter, *, value: object = None, error: BaseException | None = None
) -> Outcome:
    """Decide what follows from a run. What the steps noted counts even where the job swallowed it."""
    if progress.misuse:
        return Outcome.of("parked", progress.envelope(), progress.misuse)
    if progress.interrupted and not isinstance(error, Exception):
        return _after_interruption(job, progress.envelope())
    if error is None:
        kept = kept_value(job, value) if job.options.keep_result or progress.delivered.flow else None
        return Outcome("succeeded", progress.delivered, value=value, result=kept)
    if isinstance(error, KeyboardInterrupt):  # how Huey's worker cuts a job off
        if adapter.in_caller or adapter.shares_callers_state:
            raise error
        return after_crash(progress.envelope(), "was interrupted")
    if isinstance(error, SystemExit) and progress.stopping():  # and how a stopping RQ worker does
        return after_crash(progress.envelope(), "was stopped")
    return after_error(job, progress.envelope(), error, adapter)


def kept_value(job: Declaration, value: object) -> str | Failure:
    try:
        return job.codec.encode_result(value, settings().max_size)
    except Exception as error:  # the job has finished, and must not run again for this
        return Failure.of(error.with_traceback(None))


def _after_interruption(job: Declaration, envelope: Envelope) -> Outcome:
    most = job.options.max_resumptions
    if most is not None and envelope.resumptions >= most:
        reason = f"it was interrupted again after {most} resumptions; raise max_resumptions, and retry it"
        return Outcome.of("parked", envelope, StepError(reason))
    return Outcome("interrupted", _after(timedelta(), envelope).replace(resumptions=envelope.resumptions + 1))


def after_error(job: Declaration, envelope: Envelope, error: BaseException, adapter: Adapter) -> Outcome:
    options = job.options
    leaves = _leaves(error)
    if all(isinstance(leaf, Later | Skip) for leaf in leaves):
        error = next((leaf for leaf in leaves if isinstance(leaf, Later)), leaves[0])
    if isinstance(error, Later):
        return _after_later(job, envelope, error.wait, adapter)
    if isinstance(error, Skip):
        return Outcome("discarded", envelope)
    failure = Failure.of(error)
    if _covers(options.discard_on, error):
        return Outcome("discarded", envelope, failure, error)
    index = rule_for(job, error)
    if index is None or not adapter.capabilities(envelope.queue).retry:
        return Outcome("parked", envelope, failure, error)
    rule = options.retry[index]
    failures = list(envelope.failures)  # each rule counts its own
    while len(failures) <= index:
        failures.append(0)
    failures[index] += 1
    if rule.attempts is not None and failures[index] >= rule.attempts:
        discards = rule.then == "discard" and _covers(rule.on, error)
        return Outcome("discarded" if discards else "parked", envelope, failure, error)
    try:
        wait = rule.wait_after(failures[index], _match(rule.on, error) or error)
    except Exception as broken:
        note = f"{failure.message} (not retried, because the rule's wait failed: {Failure.of(broken)})"
        return Outcome("parked", envelope, Failure(failure.type, note, failure.traceback, failure.path), error)
    queue = envelope.queue
    if rule.queue and can_use_queue(rule.queue, job.name, options, adapter):
        queue = rule.queue
    priority = envelope.priority
    if rule.priority is not None and adapter.capabilities(queue).priority:
        priority = rule.priority
    retry = envelope.replace(attempt=envelope.attempt + 1, failures=tuple(failures), queue=queue, priority=priority)
    return Outcome("retried", _after(wait, retry), failure, error)


def _after_later(job: Declaration, envelope: Envelope, wait: timedelta, adapter: Adapter) -> Outcome:
    """Where nothing can wait, a job whose delay is optional runs again at once, and that uses an attempt."""
    can = adapter.capabilities(envelope.queue)
    if can.delay:
        return Outcome("postponed", _after(wait, envelope))
    fix = can.fixes.get("delay")
    if "delay" not in job.options.optional and not can.skips_delays:
        return Outcome.of("parked", envelope, refusal("delay", job.name, adapter, fix))
    times_put_off = envelope.attempt - sum(envelope.failures)
    if times_put_off >= RUNS_WITHOUT_WAITING:
        reason = f"{job.name} raised Later {times_put_off} times, and {adapter.name} cannot wait."
        return Outcome.of("parked", envelope, UnsupportedOption(f"{reason} {fix or 'Use a backend that has delays.'}"))
    return Outcome("postponed", _after(timedelta(), envelope).replace(attempt=envelope.attempt + 1))


def rule_for(job: Declaration, error: BaseException) -> int | None:
    """Find the place of the first retry rule that matches."""
    return next((index for index, rule in enumerate(job.options.retry) if _match(rule.on, error) is not None), None)


def _leaves(error: BaseException) -> list[BaseException]:
    """List the errors that a task group has wrapped, or else the error itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in _leaves(each)]
    return [error]


def _match(classes: tuple[type[BaseException], ...], error: BaseException) -> BaseException | None:
    return next((each for each in (error, *_leaves(error)) if isinstance(each, classes)), None)


def _covers(classes: tuple[type[BaseException], ...], error: BaseException) -> bool:
    """A job is discarded only if no other error hides in its group."""
    return isinstance(error, classes) or all(isinstance(leaf, classes) for leaf in _leaves(error))


def after_kill(job: Declaration, envelope: Envelope, adapter: Adapter) -> Outcome:
    killed = JobTimeout(f"the job ran on for {CLEAN_UP_TIME:g} s after its timeout, and was killed")
    return after_error(job, envelope.begun(), killed, adapter)


def after_crash(envelope: Envelope, how: str) -> Outcome:
    """The job's process died, perhaps through no fault of the job's, so this uses no attempt."""
    envelope = envelope.begun().replace(crashes=envelope.crashes + 1)
    crash = JobCrashed(f"its process {how}; that is crash {envelope.crashes} of {MAX_CRASHES}")
    again = Outcome.of("retried", envelope.replace(run_at=None), crash)
    return too_many_crashes(envelope, f"; the last time its process {how}") or again


def too_many_crashes(envelope: Envelope, detail: str = "") -> Outcome | None:
    if envelope.crashes < MAX_CRASHES:
        return None
    reason = f"its run began {envelope.crashes} times and never ended{detail}"
    return Outcome.of("parked", envelope, JobCrashed(reason))


def when_unknown(envelope: Envelope, adapter: Adapter) -> Outcome:
    """In a rolling deploy, a worker that knows the job may be about to start."""
    now = _clock.now()
    since = envelope.unknown_since or now
    reason = f"this worker has no job {envelope.job!r}; load its module with -A, or add that name to a job's aliases"
    if now - since >= _UNKNOWN_PATIENCE or not adapter.capabilities(envelope.queue).delay:
        return Outcome.of("parked", envelope, UnknownJob(reason))
    shortest, longest = _UNKNOWN_WAITS
    wait = min(max(now - since, shortest), longest)
    return Outcome.of("postponed", envelope.replace(run_at=now + wait, unknown_since=since), UnknownJob(reason))


def _after(wait: timedelta, envelope: Envelope) -> Envelope:
    return envelope.replace(run_at=_clock.now() + wait if wait else None, unknown_since=None)
