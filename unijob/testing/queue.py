"""`JobQueue`: real encoding, hooks and rules, on a queue that the test drains."""

import math
from collections import Counter
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self

import msgspec

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._adapter.capabilities import TimeoutLevel
from unijob._clock import Clock
from unijob._config.registry import Declaration
from unijob._config.settings import override_backend, settings
from unijob._decorator import Sender
from unijob._enqueue.aenqueue import to_thread
from unijob._execute import job_process
from unijob._execute.deliver import deliver
from unijob._execute.execute import settle
from unijob._execute.perform import run
from unijob._execute.step_log import current_step_log
from unijob._features.schedules.declaring import declared
from unijob._features.schedules.scheduler import send_tick
from unijob._job import checks
from unijob._job.outcome import Outcome
from unijob._middleware import handler_for
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import ConfigurationError, InvalidArguments
from unijob.testing.adapter import TestAdapter
from unijob.testing.interruptions import ANY_CURSOR, Interruption
from unijob.testing.matching import declaration_of, differences

_RUNS_OF_ONE_JOB = 1_000
_RUNS_IN_ALL = 50_000
_MISSES_SHOWN = 10


class JobQueue:
    """While it is entered, it holds every job, whatever backend is configured. The other settings stay.

    with JobQueue() as job_queue:      # in unittest: self.enterContext(JobQueue())
        checkout(cart)
        job_queue.assert_enqueued(send_receipt, 42)
        job_queue.drain()
    """

    def __init__(self) -> None:
        self._entered: TestAdapter | None = None
        self._interruptions: list[Interruption] = []

    @property
    def _adapter(self) -> TestAdapter:
        if self._entered is None:
            raise ConfigurationError(
                "This JobQueue is not entered, so jobs go to the real backend. "
                "Use `with JobQueue() as job_queue`, or self.enterContext(JobQueue())."
            )
        return self._entered

    def __enter__(self) -> Self:
        self._entered = TestAdapter()
        self._backend_before = override_backend(self._entered)
        self._clock_before = runtime[Clock]
        clock = runtime[Clock] = copy(self._clock_before)
        clock.skips_waits = True
        return self

    def __exit__(self, *error: object) -> None:
        job_process.leave()
        override_backend(self._backend_before)
        runtime[Clock] = self._clock_before

    def enqueued(self, job: Sender[...] | None = None) -> list[Envelope]:
        """The jobs that are waiting, retries included, in the order of sending. `using` narrows them."""
        calls = self._calls_of(job)
        if job is None:
            return calls
        return [call for call in calls if not differences(call, job._using)]

    def _calls_of(self, job: Sender[...] | None) -> list[Envelope]:
        waiting = self._adapter.jobs
        if job is not None:
            name = _name(job)
            waiting = [envelope for envelope in waiting if envelope.job == name]
        return [settings().keys.open(envelope) for envelope in waiting]

    def arguments(self, envelope: Envelope) -> dict[str, Any]:
        """What the job would be called with, by parameter name."""
        codec = declaration_of(envelope).codec
        args, kwargs = codec.decode(envelope.arguments)
        return codec.bind(args, kwargs).arguments

    @property
    def parked(self) -> list[Parked]:
        """The failed set. Each record has `id`, `job` and `error`."""
        return [msgspec.structs.replace(each, error=settings().keys.error_of(each)) for each in self._adapter.parked]

    def assert_enqueued(self, job: Sender[...], /, *args: Any, **kwargs: Any) -> Envelope:
        """Fail unless that call is waiting, and return it. With no arguments, any call of the job will do.

        Options given with `using` have to match too: `assert_enqueued(send_receipt.using(wait=300), 42)`.
        """
        __tracebackhide__ = True
        calls = self._calls_of(job)
        arguments = None
        if args or kwargs:
            arguments = job._declaration.codec.encode(args, kwargs, settings().max_size)
        misses = []
        for envelope in calls:
            miss = differences(envelope, job._using, arguments)
            if not miss:
                return envelope
            misses.append(miss)
        if misses:
            nearest = sorted(misses, key=len)[:_MISSES_SHOWN]
            found = f"Its {len(misses)} waiting calls differ:" + "".join(f"\n  - {'; '.join(miss)}" for miss in nearest)
        else:
            found = self._inventory()
        raise AssertionError(f"{job.name} is not enqueued like that. {found}")

    def assert_none_enqueued(self, job: Sender[...] | None = None) -> None:
        __tracebackhide__ = True
        if self.enqueued(job):
            raise AssertionError(f"Expected no {job.name if job else 'job'} to be enqueued. {self._inventory()}")

    def drain(
        self,
        *,
        only: Iterable[Sender[...]] | None = None,
        advance: _clock.Duration = 0,
        schedules: bool = False,
        raise_errors: bool = True,
    ) -> int:
        """Run the due jobs and those that they enqueue, most urgent first, and return the number of runs.

        `advance` moves unijob's clock on by so much, and runs delayed jobs and retries as they fall due. With
        `schedules`, each tick in that time is enqueued too. An error that parks a job is raised, unless
        `raise_errors` is off.
        """
        __tracebackhide__ = True
        names = _names(only)
        clock = runtime[Clock]
        span = _clock.duration("advance", advance)
        horizon = _clock.now() + span
        ahead_at_the_end = clock.ahead + span
        stopped: set[str] = set()
        runs: Counter[str] = Counter()
        ticks = _Ticks(horizon if schedules else None)
        while True:
            envelope = _next(self._eligible(names, stopped), ticks.next_time() or horizon)
            if envelope is None:
                if ticks.send_next():
                    continue
                break
            if handler_for(envelope):
                self._adapter.waiting.remove(envelope)
                deliver(self._adapter, envelope.dumps(), envelope.queue)
                continue
            if runs[envelope.id] >= _RUNS_OF_ONE_JOB or runs.total() >= _RUNS_IN_ALL:
                raise AssertionError(
                    f"The queue does not drain: after {runs.total():,} runs, {envelope.job} is due again. "
                    "An endless retry, a Later, or a job that enqueues itself?"
                )
            runs[envelope.id] += 1
            self._adapter.waiting.remove(envelope)
            outcome = settle(self._adapter, envelope, partial(self._run, stopped=stopped))
            if raise_errors and outcome.kind == "parked" and outcome.exception:
                raise outcome.exception
            if outcome.kind == "succeeded":
                self._require_interrupted(envelope.job)
        clock.ahead = max(clock.ahead, ahead_at_the_end)
        return runs.total()

    def _eligible(self, names: set[str] | None, stopped: set[str]) -> list[Envelope]:
        """The messages that this drain may deliver. An interrupted job is left for the next drain."""
        messages = [message for message in self._adapter.waiting if message.id not in stopped]
        if names is None:
            return messages
        return [message for message in messages if message.job in names or handler_for(message)]

    async def adrain(self, **options: Any) -> int:
        """`drain` for an async test. Async jobs run on the test's event loop."""
        return await to_thread(lambda: self.drain(**options))

    def interrupt(self, job: Sender[...], *, step: str = "", cursor: Any = ANY_CURSOR, after: str = "") -> None:
        """Stop the job once, as a deploy would. The next `drain` resumes it.

        It stops at a checkpoint in `step`, or else between the step `after` and the next one.
        """
        if bool(step) == bool(after) or (after and cursor is not ANY_CURSOR):
            raise InvalidArguments("interrupt takes either step=, with or without cursor=, or after=.")
        self._interruptions.append(Interruption(_name(job), step or after, after_the_step=bool(after), cursor=cursor))

    def pretend_lacking(self, *options: str) -> None:
        """Be a backend without these of "queue", "priority", "delay", "timeout" and "retry"."""
        checks.known(options, ("queue", "priority", "delay", "timeout", "retry"), "pretend_lacking")
        lacks: dict[str, Any] = dict.fromkeys(options, False)
        if "timeout" in lacks:
            lacks["timeout"] = TimeoutLevel.NONE
        self._adapter.can = replace(self._adapter.can, **lacks)

    def _run(self, job: Declaration, envelope: Envelope, adapter: Adapter, stopped: set[str]) -> Outcome:
        def stopping() -> bool:
            steps = current_step_log.get(None)
            for planned in self._interruptions:
                if steps and planned.job == job.name and planned.is_reached(steps):
                    self._interruptions.remove(planned)
                    stopped.add(envelope.id)
                    break
            return envelope.id in stopped

        return run(job, envelope, adapter, stopping)

    def _require_interrupted(self, job: str) -> None:
        """A job that has finished must have met its interruption, unless another call of it still may."""
        for planned in self._interruptions:
            if planned.job == job and not any(envelope.job == job for envelope in self._adapter.jobs):
                raise AssertionError(f"{job} finished uninterrupted: it has no checkpoint {planned}.")

    def _inventory(self) -> str:
        counts = Counter(envelope.job for envelope in self._adapter.jobs)
        listed = ", ".join(f"{name} ({count})" for name, count in counts.items())
        return f"Waiting: {listed or 'nothing'}."


class _Ticks:
    """The ticks of the declared schedules, from now until the end of a drain."""

    def __init__(self, until: datetime | None) -> None:
        self._until = until.timestamp() if until else 0
        now = _clock.now().timestamp()
        self._next = {name: schedule.timetable.after(now) for name, schedule in declared().items()}

    def next_time(self) -> datetime | None:
        tick = min(self._next.values(), default=math.inf)
        return datetime.fromtimestamp(tick, UTC) if tick <= self._until else None

    def send_next(self) -> bool:
        """Move the clock on to the next tick, and send it. Returns False if there is none left."""
        due = self.next_time()
        if due is None:
            return False
        _clock.sleep((due - _clock.now()).total_seconds())
        name = min(self._next, key=self._next.__getitem__)
        schedule, tick = declared()[name], self._next[name]
        send_tick(schedule, tick)
        self._next[name] = schedule.timetable.after(tick)
        return True


def _name(job: object) -> str:
    if not isinstance(job, Sender):
        raise InvalidArguments(f"job_queue takes the decorated function itself, and not a {type(job).__name__}.")
    return job.name


def _names(only: Iterable[Sender[...]] | None) -> set[str] | None:
    if only is None:
        return None
    if isinstance(only, Sender | str):  # one job without a list, or a name, which `_name` refuses
        return {_name(only)}
    return {_name(job) for job in only}


def _next(messages: list[Envelope], horizon: datetime) -> Envelope | None:
    """The message to deliver now. If none is due, the clock moves on to the first that will be by `horizon`."""
    if not messages:
        return None
    now = _clock.now()
    first = min(message.run_at or now for message in messages)
    if first > now:
        if first > horizon:
            return None
        runtime[Clock].ahead += first - now
        now = first
    due = [message for message in messages if not message.run_at or message.run_at <= now]
    return min(due, key=lambda message: message.priority)
