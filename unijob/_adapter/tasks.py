"""A host's own tasks and schedules in unijob's terms, as an adapter shows them to `unijob translate` and `check`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Backoff:
    """A retry's wait that grows by `factor` each time, in seconds."""

    first: float
    most: float | None = None
    factor: float = 2

    def __call__(self, n: int, error: object) -> float:
        return min(self.first * self.factor ** (n - 1), self.most or float("inf"))


@dataclass(kw_only=True)
class NativeTask:
    name: str
    function: Callable[..., Any]
    attribute: str
    """The one under which the task, as its module has it, keeps that function."""
    options: dict[str, object] = field(default_factory=dict)
    """For `unijob.job`."""
    stated: dict[str, str] = field(default_factory=dict)
    """For each of those that is not just the backend's default, the backend's name for it."""
    notes: list[str] = field(default_factory=list)
    """What has no equivalent, or changes its meaning."""

    def set(self, option: str, value: object, stated_as: str | None) -> None:
        self.options[option] = value
        if stated_as:
            self.stated[option] = stated_as


@dataclass(kw_only=True)
class NativeSchedule:
    """It has `every` or `times`, unless it cannot be translated."""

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
