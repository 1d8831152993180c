"""`JobQueue`: real encoding, hooks and rules, on a queue that the test drains."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, Self

import msgspec

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._adapter.capabilities import TimeoutLevel
from unijob._clock import Clock
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._config.settings import override_backend, settings
from unijob._decorator import Sender
from unijob._enqueue.aenqueue import to_thread
from unijob._execute.execute import settle
from unijob._execute.perform import run
from unijob._execute.step_log import current_step_log
from unijob._job import checks
from unijob._job.outcome import Outcome
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import ConfigurationError, InvalidArguments
from unijob.testing.adapter import TestAdapter

_RUNS_OF_ONE_JOB = 1_000
_RUNS_IN_ALL = 50_000
_ANY: Any = object()
_ENDED: Any = object()


class JobQueue:
    """While it is entered, it holds every job, whatever backend is configured. The other settings stay.

    with JobQueue() as job_queue:      # in unittest: self.enterContext(JobQueue())
        checkout(cart)
        job_queue.assert_enqueued(send_receipt, 42)
        job_queue.drain()
    """

    def __init__(self) -> None:
        self._entered: TestAdapter | None = None
        self._interruptions: list[tuple[str, str, Any]] = []

    @property
    def _held(self) -> TestAdapter:
        if self._entered is None:
            raise ConfigurationError(
                "This JobQueue is not entered, so jobs go to the real backend. "
                "Use `with JobQueue() as job_queue`, or self.enterContext(JobQueue())."
            )
        return self._entered

    def __enter__(self) -> Self:
        self._entered = TestAdapter()
        self._before = override_backend(self._held), runtime[Clock].ahead
        return self

    def __exit__(self, *error: object) -> None:
        override_backend(self._before[0])
        runtime[Clock].ahead = self._before[1]

    def enqueued(self, job: Sender[...] | None = None) -> list[Envelope]:
        """The jobs that are waiting, retries included, in the order of sending. `using` narrows them."""
        return [each for each in self._calls_of(job) if job is None or not _differences(each, dict(job._using))]

    def _calls_of(self, job: Sender[...] | None) -> list[Envelope]:
        name = None if job is None else _name(job)
        return [settings().keys.open(each) for each in self._held.waiting if name in (None, each.job)]

    def arguments(self, envelope: Envelope) -> dict[str, Any]:
        """What the job would be called with, by parameter name."""
        codec = _declaration(envelope).codec
        args, kwargs = codec.decode(envelope.arguments)
        return codec.bind(args, kwargs).arguments

    @property
    def parked(self) -> list[Parked]:
        """The failed set. Each record has `id`, `job` and `error`."""
        return [msgspec.structs.replace(each, error=settings().keys.error_of(each)) for each in self._held.parked]

    def assert_enqueued(self, job: Sender[...], /, *args: Any, **kwargs: Any) -> Envelope:
        """Fail unless that call is waiting, and return it. With no arguments, any call of the job will do.

        Options given with `using` have to match too: `assert_enqueued(send_receipt.using(wait=300), 42)`.
        """
        __tracebackhide__ = True
        calls, declaration = self._calls_of(job), job._declaration
        wanted = dict(job._using)
        if args or kwargs:
            wanted["arguments"] = _by_name(declaration, declaration.codec.encode(args, kwargs, settings().max_size))
        for envelope in calls:
            if not _differences(envelope, wanted):
                return envelope
        misses = sorted((_differences(each, wanted) for each in calls), key=len)
        nearest = "".join(f"\n  - {'; '.join(miss)}" for miss in misses[:10])
        found = f"Its {len(misses)} waiting calls differ:{nearest}" if misses else self._inventory()
        raise AssertionError(f"{job.name} is not enqueued like that. {found}")

    def assert_none_enqueued(self, job: Sender[...] | None = None) -> None:
        __tracebackhide__ = True
        if self.enqueued(job):
            raise AssertionError(f"Expected no {job.name if job else 'job'} to be enqueued. {self._inventory()}")

    def drain(
        self, *, only: Iterable[Sender[...]] | None = None, advance: _clock.Duration = 0, raise_errors: bool = True
    ) -> int:
        """Run the due jobs and those that they enqueue, most urgent first, and return the number of runs.

        `advance` moves unijob's clock on by so much, and runs delayed jobs and retries as they fall due. An error
        that parks a job is raised, unless `raise_errors` is off.
        """
        __tracebackhide__ = True
        names = None if only is None else {_name(job) for job in ([only] if isinstance(only, Sender | str) else only)}
        until = runtime[Clock].ahead + _clock.duration("advance", advance)
        began, stopped, runs = _clock.now() - runtime[Clock].ahead, set[str](), Counter[str]()
        while True:
            chosen = [e for e in self._held.waiting if e.id not in stopped and (names is None or e.job in names)]
            envelope = _next(chosen, max(began + until, _clock.now()))
            if envelope is None:
                runtime[Clock].ahead = max(runtime[Clock].ahead, until)
                return runs.total()
            runs[envelope.id] += 1
            if runs[envelope.id] > _RUNS_OF_ONE_JOB or runs.total() > _RUNS_IN_ALL:
                raise AssertionError(
                    f"The queue does not drain: after {runs.total() - 1:,} runs, {envelope.job} is due again. "
                    "An endless retry, a Later, or a job that enqueues itself?"
                )
            self._held.waiting.remove(envelope)
            outcome = settle(self._held, envelope, partial(self._run, stopped=stopped))
            if raise_errors and outcome.kind == "parked" and outcome.exception:
                raise outcome.exception
            if outcome.kind == "succeeded":
                self._require_interrupted(envelope.job)

    async def adrain(self, **options: Any) -> int:
        """`drain` for an async test. Async jobs run on the test's event loop."""
        return await to_thread(lambda: self.drain(**options))

    def interrupt(self, job: Sender[...], *, step: str = "", cursor: Any = _ANY, after: str = "") -> None:
        """Stop the job once, as a deploy would. The next `drain` resumes it.

        It stops at a checkpoint in `step`, or else between the step `after` and the next one.
        """
        if bool(step) == bool(after) or (after and cursor is not _ANY):
            raise InvalidArguments("interrupt takes either step=, with or without cursor=, or after=.")
        self._interruptions.append((_name(job), step or after, _ENDED if after else cursor))

    def pretend_lacking(self, *options: str) -> None:
        """Be a backend without these of "queue", "priority", "delay", "timeout" and "retry"."""
        checks.known(options, ("queue", "priority", "delay", "timeout", "retry"), "pretend_lacking")
        lacks: dict[str, Any] = {option: TimeoutLevel.NONE if option == "timeout" else False for option in options}
        self._held.can = replace(self._held.can, **lacks)

    def _run(self, job: Declaration, envelope: Envelope, adapter: Adapter, stopped: set[str]) -> Outcome:
        def stopping() -> bool:
            progress = current_step_log.get(None)
            name, at = (progress.position or (progress.last_finished, _ENDED)) if progress else (None, None)
            for planned in self._interruptions:
                if planned[:2] == (job.name, name) and planned[2] in ((_ENDED,) if at is _ENDED else (_ANY, at)):
                    self._interruptions.remove(planned)
                    stopped.add(envelope.id)
                    break
            return envelope.id in stopped

        return run(job, envelope, adapter, stopping)

    def _require_interrupted(self, job: str) -> None:
        for name, step, cursor in self._interruptions:
            if name == job and not any(each.job == job for each in self._held.waiting):
                at = "" if cursor in (_ANY, _ENDED) else f" at the cursor {cursor!r}"
                where = "after" if cursor is _ENDED else "in"
                raise AssertionError(f"{job} finished uninterrupted: it has no checkpoint {where} a step {step!r}{at}.")

    def _inventory(self) -> str:
        counts = Counter(envelope.job for envelope in self._held.waiting)
        return f"Waiting: {', '.join(f'{name} ({count})' for name, count in counts.items()) or 'nothing'}."


def _name(job: object) -> str:
    if not isinstance(job, Sender):
        raise InvalidArguments(f"job_queue takes the decorated function itself, and not a {type(job).__name__}.")
    return job.name


def _next(waiting: list[Envelope], horizon: datetime) -> Envelope | None:
    """The job to run now. If none is due, the clock moves on to the first that will be by `horizon`."""
    now = _clock.now()
    first = min((envelope.run_at or now for envelope in waiting), default=None)
    if first is None or first > max(horizon, now):
        return None
    if first > now:
        runtime[Clock].ahead += first - now
    due = [envelope for envelope in waiting if (envelope.run_at or now) <= max(first, now)]
    return min(due, key=lambda envelope: envelope.priority)


def _declaration(envelope: Envelope) -> Declaration:
    job = registry.find(envelope.job)
    assert job is not None
    return job


def _by_name(job: Declaration, arguments: msgspec.Raw) -> dict[str, Any]:
    """Still encoded, so that comparing loads no record."""
    args, kwargs = job.codec.as_json(arguments)
    bound = job.codec.bind(args, kwargs)
    bound.apply_defaults()
    return bound.arguments


def _differences(envelope: Envelope, wanted: dict[str, Any]) -> list[str]:
    found = {
        "queue": envelope.queue,
        "priority": envelope.priority,
        "timeout": envelope.timeout,
        "wait_until": envelope.run_at,
        "expires": envelope.expires_at,
        "wait": (envelope.run_at or envelope.enqueued_at) - envelope.enqueued_at,
    }
    if envelope.expires_at and not isinstance(wanted.get("expires"), datetime):
        found["expires"] = envelope.expires_at - (envelope.run_at or envelope.enqueued_at)
    pairs = [(name, found[name], value) for name, value in wanted.items() if name in found]
    if "arguments" in wanted:
        has = _by_name(_declaration(envelope), envelope.arguments)
        pairs += [(name, has[name], value) for name, value in wanted["arguments"].items()]
    return [f"{name} is {has!r}, not {value!r}" for name, has, value in pairs if has != value]
