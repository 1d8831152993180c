"""One run of a job, in this thread: context, hooks, arguments, function."""

import inspect
import logging
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._enqueue.enqueue import callers_loop
from unijob._enqueue.refusal import refusal
from unijob._execute import rules
from unijob._execute.current import Run, Stopping, never, running
from unijob._execute.deadline import GREEN_FIX, Deadline, Watchdog, deadlines, timeout_level
from unijob._execute.isolation import ForksEndHere, same_directory
from unijob._execute.outcome import Outcome
from unijob._execute.progress import Progress, in_progress
from unijob._hooks import context
from unijob._hooks.hooks import hooks_for
from unijob._serialization.envelope import Envelope
from unijob._serialization.values import NotLoaded
from unijob.errors import Skip

log = logging.getLogger("unijob")


def run(
    job: Declaration, envelope: Envelope, adapter: Adapter, stopping: Stopping = never, watchdog: Watchdog | None = None
) -> Outcome:
    timeout = envelope.timeout
    if timeout and not (watchdog or timeout_level()):  # only here can it be known
        if "timeout" not in job.options.optional:
            return Outcome.of("parked", envelope, refusal("timeout", job.name, adapter, GREEN_FIX))
        timeout = None
    progress = Progress(job, envelope, stopping)
    this = Run.of(job.name, envelope, adapter, stopping)
    try:
        with nullcontext() if this.inline else same_directory():
            value = context.fresh().run(_perform, job, this, timeout and timeout.total_seconds(), progress, watchdog)
    except BaseException as error:
        return rules.after_run(job, progress, adapter, error=error)
    return rules.after_run(job, progress, adapter, value=value)


def _perform(job: Declaration, this: Run, seconds: Any, progress: Progress, watchdog: Watchdog | None) -> object:
    """What it sets in its context stays there. The timeout is for the arguments and the function."""
    envelope, hooks = progress.delivered, hooks_for("around_perform", job.name)
    loop = callers_loop.get()
    running.set(this)
    in_progress.set(progress)
    callers_loop.set(None)

    def start() -> "tuple[Deadline | None, Callable[[], Any]]":  # in quotes, or each run would evaluate it
        deadline, loading = Deadline(seconds, watchdog) if seconds else None, job.codec.load(envelope.arguments)
        if deadline:
            deadlines.set((*deadlines.get(), deadline))

        def call() -> object:
            args, kwargs = loading()
            return job.function(*args, **kwargs)

        return deadline, (lambda: deadline.call(call)) if deadline else call

    with context.restored(envelope):
        if job.is_async or any(map(inspect.isasyncgenfunction, hooks)):
            from unijob._execute import coroutines

            return coroutines.complete(coroutines.perform(this, hooks, start), loop if job.is_async else None)
        if not hooks:
            return _call(*start())
        with ExitStack() as entered:
            for hook in hooks:
                entered.enter_context(contextmanager(hook)(this))
            return _call(*start())
        return None  # a hook swallowed the job's error


def _call(deadline: Deadline | None, call: Callable[[], Any]) -> object:
    """Nothing is known to be async, but a record's loader or a wrapped function may turn out to be."""
    with deadline.watched if deadline else nullcontext(), ForksEndHere():
        try:
            result = call()
        except NotLoaded as first:
            from unijob._execute import coroutines

            return coroutines.complete(coroutines.call(deadline, call, first))
        if inspect.iscoroutine(result):
            from unijob._execute import coroutines

            return coroutines.complete(coroutines.within(deadline, result))
        return result


def report_failure(outcome: Outcome, adapter: Adapter) -> None:
    """Call the `on_failure` hooks, where this process holds the error that parked or discarded a job."""
    envelope, error = outcome.envelope, outcome.exception
    if outcome.kind not in ("parked", "discarded") or error is None or isinstance(error, Skip):
        return
    job = registry.find(envelope.job)
    this = Run.of(job.name if job else envelope.job, envelope, adapter, never)

    def call(hook: Callable[..., object]) -> None:
        running.set(this)
        with ExitStack() as entered:
            try:
                entered.enter_context(context.restored(envelope))
            except Exception:  # that may be the very failure to report
                log.warning("The carried values of %s[%s] cannot be restored.", envelope.job, envelope.id)
            if inspect.iscoroutine(result := hook(this, error)):
                from unijob._execute.coroutines import complete

                complete(result)

    for hook in hooks_for("on_failure", this.name):
        try:
            context.fresh().run(call, hook)
        except Exception:
            log.exception("An on_failure hook failed for %s[%s].", envelope.job, envelope.id)
