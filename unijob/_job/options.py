"""A job's options, as the decorator and the host's overrides give them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import Any, TypedDict

from unijob._clock import Duration, duration
from unijob._job import checks
from unijob._job.debounce import Debounce
from unijob._job.limit import Limit
from unijob._job.rate import Rate
from unijob._job.retry import ErrorClasses, Retry
from unijob._serialization.envelope import DEFAULT_PRIORITY, DEFAULT_QUEUE, Envelope
from unijob.errors import InvalidOption

DEFAULT_BACKEND = "default"

_NEED_A_STORE = ("limit", "rate", "debounce", "keep_result")
_WISHES = ("queue", "priority", "delay", "timeout", "retry", *_NEED_A_STORE)


class GivenOptions(TypedDict, total=False):
    # A ParamSpec in these callables would break the inference of the job's own signature.
    queue: str | Callable[..., str] | None
    priority: int | Callable[..., int] | None
    timeout: Duration | None
    retry: Retry | Sequence[Retry] | None
    discard_on: ErrorClasses | None
    aliases: Sequence[str] | None
    optional: Sequence[str] | None
    save_every: Duration | None
    max_resumptions: int | None
    after_commit: bool | None
    backend: str | Callable[[Envelope], str] | None
    limit: Limit | None
    rate: Rate | None
    debounce: Debounce | None
    expires: Duration | datetime | None
    keep_result: Duration | None


@dataclass(frozen=True)
class Options:
    queue: str | Callable[..., str] = DEFAULT_QUEUE
    priority: int | Callable[..., int] = DEFAULT_PRIORITY
    timeout: timedelta | None = None
    retry: tuple[Retry, ...] = ()
    discard_on: tuple[type[BaseException], ...] = ()
    aliases: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    save_every: timedelta = timedelta(minutes=5)
    max_resumptions: int | None = None
    after_commit: bool = True
    backend: str | Callable[[Envelope], str] = DEFAULT_BACKEND
    limit: Limit | None = None
    rate: Rate | None = None
    debounce: Debounce | None = None
    expires: timedelta | datetime | None = None
    keep_result: timedelta | None = None

    @cached_property
    def features(self) -> frozenset[str]:
        """The options in use that a middleware provides."""
        return frozenset(name for name in _NEED_A_STORE if getattr(self, name))

    def named_queues(self) -> list[str]:
        return [queue for queue in (self.queue, *(rule.queue for rule in self.retry)) if isinstance(queue, str)]


def read(given: Mapping[str, object], owner: str) -> dict[str, Any]:
    """Check options, and return them as fields of `Options`. None stands for the default."""
    checks.known(given, _READERS, owner)
    try:
        return {
            name: getattr(Options, name) if value is None else _READERS[name](value) for name, value in given.items()
        }
    except InvalidOption as error:
        raise InvalidOption(f"{owner}: {error}") from None


def _rules(value: object) -> tuple[object, ...]:
    rules = checks.several(value)
    if not all(isinstance(rule, Retry) for rule in rules):
        raise InvalidOption(f"retry={value!r} is not a rule; give unijob.Retry(attempts=...), or a list of them.")
    return rules


def _wishes(value: object) -> tuple[object, ...]:
    names = checks.several(value)
    for name in names:
        if name not in _WISHES:
            raise InvalidOption(f"{name!r} cannot be optional; choose from {', '.join(_WISHES)}.")
    return names


def _resumptions(value: object) -> int:
    if type(value) is not int or value < 0:
        raise InvalidOption(f"max_resumptions={value!r} is not a count; give 0 or more, or None for no limit.")
    return value


def _backend(value: object) -> object:
    if not (checks.accepts(value, None) if callable(value) else isinstance(value, str)):
        raise InvalidOption("backend is a name from configure(backends=...), or a function (envelope) that gives one.")
    return value


def _policy(option: str, cls: type, example: str, value: object) -> object:
    if not isinstance(value, cls):
        raise InvalidOption(f"{option}={value!r} is not a {option}; give unijob.{cls.__name__}({example}).")
    return value


def _keep_result(value: object) -> timedelta:
    if not (kept := duration("keep_result", value)):
        raise InvalidOption(f"keep_result={value!r} keeps nothing; give more than 0 seconds, or None.")
    return kept


_READERS: dict[str, Callable[[object], object]] = {
    "queue": lambda value: value if callable(value) else checks.queue(value),
    "priority": lambda value: value if callable(value) else checks.priority(value),
    "timeout": checks.timeout,
    "retry": _rules,
    "discard_on": lambda value: checks.error_classes("discard_on", value),
    "aliases": lambda value: tuple(map(checks.job_name, checks.several(value))),
    "optional": _wishes,
    "after_commit": lambda value: checks.flag("after_commit", value),
    "save_every": lambda value: duration("save_every", value),
    "max_resumptions": _resumptions,
    "backend": _backend,
    "limit": partial(_policy, "limit", Limit, "to=1"),
    "rate": partial(_policy, "rate", Rate, "10, per=60"),
    "debounce": partial(_policy, "debounce", Debounce, "5"),
    "expires": checks.expires,
    "keep_result": _keep_result,
}
