"""A host's own tasks and schedules in unijob's terms, as an adapter shows them to `unijob translate` and `check`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Any

from unijob._adapter import task_code


@dataclass(frozen=True)
class Backoff:
    """A retry's wait that grows by `factor` each time, in seconds."""

    first: float
    most: float | None = None
    factor: float = 2

    def __call__(self, n: int, error: object) -> float:
        return min(self.first * self.factor ** (n - 1), self.most or inf)


@dataclass(frozen=True)
class Behaviour:
    """Something that the backend does for a task beside calling its function, and that a job would not do."""

    what: str
    """A clause about the task, such as "it has on_success from shop.Export"."""
    instead: str
    """What takes it over in a job: the name of a hook, "retry" for a rule, or "function" for another function."""
    shared: bool = False
    """Whether it holds for all of the host's tasks, so that a hook for all jobs can take it over."""


@dataclass(kw_only=True)
class NativeTask:
    """One of the host's own tasks."""

    name: str
    function: Callable[..., Any]
    """The task's function, with its decorators."""
    attribute: str
    """The attribute under which the task, as its module has it, keeps that function."""
    options: dict[str, object] = field(default_factory=dict)
    """The options for `unijob.job`."""
    stated: dict[str, str] = field(default_factory=dict)
    """For each of those that is not just the backend's default, the backend's name for it."""
    notes: list[str] = field(default_factory=list)
    """Sentences on what has no equivalent, or changes its meaning."""
    behaviours: list[Behaviour] = field(default_factory=list)
    """Until a job has taken these over, it is no replacement for the task."""

    def set(self, option: str, value: object, stated_as: str | None) -> None:
        self.options[option] = value
        if stated_as:
            self.stated[option] = stated_as

    def relies_on(self, what: str, *instead: str, shared: bool = False) -> None:
        """Add a behaviour, which a job takes over only with all that `instead` names."""
        self.behaviours += [Behaviour(what, each, shared) for each in instead]

    def relies_on_handler(self, handler: object, event: str, instead: str, *, shared: bool) -> None:
        """Add a signal's handler, if it is the application's own. A library's, such as Sentry's, serves jobs too."""
        module = task_code.module_of(handler)
        if task_code.is_applications_own(module, beside=task_code.module_of(task_code.innermost(self.function))):
            name = getattr(handler, "__qualname__", type(handler).__qualname__)
            self.relies_on(f"{module}.{name} handles its {event}", instead, shared=shared)

    def uses(self, name: str) -> bool:
        """Return whether its code has that global name or attribute. A method's call is asked for as ".retry("."""
        return name in self._names_used

    def uses_its_binding(self) -> bool:
        """For a function that is a method of its task, return whether it may look at `self`."""
        return task_code.uses_first_argument(getattr(self.function, "__func__", self.function))

    @cached_property
    def _names_used(self) -> Collection[str]:
        return task_code.names_used(self.function)


@dataclass(kw_only=True)
class NativeSchedule:
    """One of the host's periodic tasks. It has `every` or `times`, unless it cannot be translated."""

    name: str
    task: str
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    using: dict[str, object] = field(default_factory=dict)
    every: float | None = None
    times: Sequence[Collection[int]] = ()
    """The minutes, hours, days, months and weekdays (from 0 for Sunday) that all have to match."""
    timezone: str | None = None
    notes: list[str] = field(default_factory=list)
