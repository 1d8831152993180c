"""Hooks, for all jobs or for one."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from unijob._job import checks
from unijob._job.run import Run
from unijob._runtime import runtime
from unijob._serialization.envelope import Envelope
from unijob.errors import ConfigurationError

Hook = TypeVar("Hook", bound=Callable[..., Any])
OnEnvelope = TypeVar("OnEnvelope", bound=Callable[[Envelope], object])
Around = TypeVar("Around", bound="Callable[[Run], Iterator[Any] | AsyncIterator[Any]]")
Lifespan = TypeVar("Lifespan", bound="Callable[[], Iterator[Any] | AsyncIterator[Any]]")
OnFailure = TypeVar("OnFailure", bound="Callable[[Run, BaseException], object]")


@dataclass
class Registered:
    hooks: list[tuple[str, str | None, Callable[..., Any]]] = field(default_factory=list)
    """Kind, job name or None for all, and function, in the order of registration."""


@dataclass
class AroundWorker:
    hooks: list[Callable[..., Any]] = field(default_factory=list)


def worker_hooks() -> list[Callable[..., Any]]:
    return runtime[AroundWorker].hooks


def around_worker(hook: Lifespan) -> Lifespan:
    """Wrap the life of each process that runs jobs in a generator, plain or async.

    @unijob.around_worker
    async def http_client():
        async with httpx.AsyncClient() as clients.http:
            yield
    """
    is_generator = inspect.isgeneratorfunction(hook) or inspect.isasyncgenfunction(hook)
    if not is_generator or not checks.accepts(hook):
        raise ConfigurationError("An around_worker hook is a generator without parameters, which yields once.")
    if not any(same_function(each, hook) for each in worker_hooks()):  # its module may be loaded twice
        worker_hooks().append(hook)
    return hook


def any_hooks() -> bool:
    return bool(runtime[Registered].hooks)


def hooks_for(kind: str, job: str) -> list[Callable[..., Any]]:
    if not (registered := runtime[Registered].hooks):
        return []
    return [hook for its_kind, its_job, hook in registered if its_kind == kind and its_job in (None, job)]


class Hooks:
    """The four decorators. A job has them for itself, and `unijob` has them for all jobs."""

    def _hooked_job(self) -> str | None:
        return None

    def before_enqueue(self, hook: OnEnvelope) -> OnEnvelope:
        """Call `hook(envelope)` in the caller. If it raises, the job is not sent; `unijob.Skip` halts it quietly."""
        return self._add("before_enqueue", hook, "envelope")

    def after_enqueue(self, hook: OnEnvelope) -> OnEnvelope:
        """Call `hook(envelope)` once the broker has confirmed the job. An error in it is only logged."""
        return self._add("after_enqueue", hook, "envelope")

    def around_perform(self, hook: Around) -> Around:
        """Wrap each run in a generator, plain or async, under `contextmanager`'s rules. `yield` gives the job's value.

        @unijob.around_perform
        def timed(run):
            began = time.monotonic()
            value = yield
            statsd.timing(run.name, time.monotonic() - began)
        """
        if not (inspect.isgeneratorfunction(hook) or inspect.isasyncgenfunction(hook)):
            raise ConfigurationError("An around_perform hook is a generator: it has to yield once, for the job to run.")
        return self._add("around_perform", hook, "run")

    def on_failure(self, hook: OnFailure) -> OnFailure:
        """Call `hook(run, error)` once, when a job is parked or its rules discard it. An error in it is only logged."""
        return self._add("on_failure", hook, "run", "error")

    def _add(self, kind: str, hook: Hook, *parameters: str) -> Hook:
        if not callable(hook) or not checks.accepts(hook, *parameters):
            raise ConfigurationError(f"A {kind} hook is a function of ({', '.join(parameters)}).")
        if kind.endswith("enqueue") and inspect.iscoroutinefunction(hook):
            raise ConfigurationError(f"A {kind} hook cannot be async: a plain enqueue could not await it.")
        # A module that is loaded twice, as __main__ and by its name, must not have its hooks run twice.
        entry, registered = (kind, self._hooked_job(), hook), runtime[Registered].hooks
        same = [n for n, other in enumerate(registered) if other[:2] == entry[:2] and same_function(other[2], hook)]
        if same:
            registered[same[0]] = entry
        else:
            registered.append(entry)
        return hook


def same_function(one: Any, other: Any) -> bool:
    """Whether they are equal, or come from the same place at the top level of a module."""
    if one == other:
        return True
    if not (inspect.isfunction(one) and inspect.isfunction(other)) or one.__closure__ or "<" in one.__qualname__:
        return False
    return (one.__qualname__, one.__code__) == (other.__qualname__, other.__code__) and (
        one.__code__.co_filename == other.__code__.co_filename
    )


_all = Hooks()
before_enqueue, after_enqueue = _all.before_enqueue, _all.after_enqueue
around_perform, on_failure = _all.around_perform, _all.on_failure
