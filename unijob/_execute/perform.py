"""One run of a job, in this thread: context, hooks, arguments, function."""

import inspect
import logging
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import Context
from functools import partial
from types import CoroutineType

from msgspec import structs

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._enqueue.aenqueue import callers_loop
from unijob._enqueue.refusal import refusal
from unijob._execute import job_process, rules
from unijob._execute.around import plain_hook
from unijob._execute.call import Call
from unijob._execute.deadline import GREEN_FIX, Watchdog, timeout_level
from unijob._execute.interrupt import Interrupt
from unijob._execute.isolation import current_directory, return_to
from unijob._execute.reports import Reporter
from unijob._execute.step_log import StepLog, current_step_log
from unijob._hooks import context, monitors
from unijob._hooks.hooks import hooks_for, worker_hooks
from unijob._job.outcome import Outcome
from unijob._job.run import Run, Stopping, never, running
from unijob._middleware import middleware_for
from unijob._serialization.envelope import Envelope
from unijob._serialization.loaded import LoadedArguments
from unijob._serialization.values import NotLoaded
from unijob._threads import around_a_coroutine
from unijob.errors import Skip

log = logging.getLogger("unijob")


def run(
    job: Declaration,
    envelope: Envelope,
    adapter: Adapter,
    stopping: Stopping = never,
    watchdog: Watchdog | None = None,
    on_timeout: Callable[[], object] | None = None,
) -> Outcome:
    """`on_timeout` is called, from any thread, just before `JobTimeout` is raised in the job."""
    if not envelope.bridge:
        return _run(job, envelope, adapter, stopping, watchdog, on_timeout)
    return job.around_run(envelope, adapter, partial(_run, job, envelope, adapter, stopping, watchdog, on_timeout))


def _run(
    job: Declaration,
    envelope: Envelope,
    adapter: Adapter,
    stopping: Stopping,
    watchdog: Watchdog | None,
    on_timeout: Callable[[], object] | None,
) -> Outcome:
    timeout = envelope.timeout
    if timeout and not (watchdog or timeout_level()):  # only here can it be known
        if "timeout" not in job.options.optional:
            return Outcome.of("parked", envelope, refusal("timeout", job.name, adapter, GREEN_FIX))
        timeout = None
    steps = StepLog(job, envelope, stopping)
    arguments = LoadedArguments(job.codec, envelope.arguments)
    this = Run.of(job.name, envelope, adapter, stopping, arguments)
    if reporter := _reporter(job, envelope):
        this = structs.replace(this, _report=reporter)
    directory = scopes = None
    if not this.inline:  # inline, those are the caller's
        directory = current_directory()
        scopes = monitors.watch(job.name, envelope)
    interrupt = Interrupt(envelope)
    call = Call(job, arguments, interrupt, timeout, watchdog, on_timeout)
    try:
        with interrupt:
            if scopes:
                value = context.fresh().run(_perform_watched, job, this, call, steps, scopes)
            else:
                value = context.fresh().run(_perform, job, this, call, steps)
    except BaseException as error:
        if interrupt.requested:
            return Outcome("cancelled", envelope)
        return structs.replace(rules.after_run(job, steps, adapter, error=error), scopes=scopes, arguments=arguments)
    finally:
        return_to(directory)
        if reporter:
            reporter.close()
    return rules.after_run(job, steps, adapter, value=value)


def _reporter(job: Declaration, envelope: Envelope) -> Reporter | None:
    for middleware in middleware_for(job.options):
        if write := middleware.progress_writer(job, envelope):
            return Reporter(job.name, write)
    return None


def _perform_watched(job: Declaration, this: Run, call: Call, steps: StepLog, scopes: monitors.SentryScopes) -> object:
    with scopes.entered():
        return _perform(job, this, call, steps)


def _perform(job: Declaration, this: Run, call: Call, steps: StepLog) -> object:
    """What it sets in its context stays there. `coroutines` is imported late, since asyncio is slow to import."""
    hooks, loop = hooks_for("around_perform", job.name), callers_loop.get()
    if worker_hooks():
        Context().run(job_process.enter_hooks, callers_loop=loop)
    running.set(this)
    current_step_log.set(steps)
    callers_loop.set(None)
    with context.restored(this.envelope):
        if job.is_async or any(map(inspect.isasyncgenfunction, hooks)):
            from unijob._execute import coroutines, loops

            return loops.complete(coroutines.perform(this, hooks, call), loop if job.is_async else None)
        if not hooks:
            return _call(call)
        with ExitStack() as entered:
            for hook in hooks:
                entered.enter_context(plain_hook(hook, this, call))
            call.value = _call(call)
            return call.value
        return None  # a hook swallowed the job's error


def _call(call: Call) -> object:
    with call:
        try:
            result = call()
        except NotLoaded as loading:  # a record's loader has turned out to be async
            result = loading
        if isinstance(result, (NotLoaded, CoroutineType)):
            from unijob._execute import coroutines, loops

            return loops.complete(coroutines.finish(call, result))
        return result


def report_failure(outcome: Outcome, adapter: Adapter) -> None:
    """Call the `on_failure` hooks, where this process holds the error that parked or discarded a job."""
    envelope, error = outcome.envelope, outcome.exception
    if outcome.kind not in ("parked", "discarded") or error is None or isinstance(error, Skip):
        return
    job = registry.job_of(envelope)
    arguments = outcome.arguments
    if job and not arguments:  # it has not run in this process
        arguments = LoadedArguments(job.codec, envelope.arguments)
    this = Run.of(job.name if job else envelope.job, envelope, adapter, never, arguments)
    # Inline, the caller gets the error. A host that has seen it has reported it in its own way.
    if outcome.kind == "parked" and not this.inline and not outcome.host_knows:
        monitors.report(this.name, envelope, error, outcome.scopes)

    def call(hook: Callable[..., object]) -> None:
        running.set(this)
        with ExitStack() as entered:
            try:
                entered.enter_context(context.restored(envelope))
            except Exception:  # that may be the very failure to report
                log.warning("The carried values of %s[%s] cannot be restored.", envelope.job, envelope.id)
            result = hook(this, error)
            if inspect.iscoroutine(result):
                from unijob._execute.loops import complete

                with around_a_coroutine():
                    complete(result)

    for hook in hooks_for("on_failure", this.name):
        try:
            context.fresh().run(call, hook)
        except Exception:
            log.exception("An on_failure hook failed for %s[%s].", envelope.job, envelope.id)
