"""The decorator, and what it returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, TypeAlias, TypedDict, TypeVar, Unpack, overload

from unijob._clock import Duration, duration
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._enqueue.aenqueue import aenqueue
from unijob._enqueue.enqueue import enqueue
from unijob._enqueue.prepared import Prepared, prepare
from unijob._hooks.hooks import Hooks
from unijob._hooks.plain_calls import call_plainly
from unijob._job import checks, naming, options
from unijob._job.options import GivenOptions, Options
from unijob._serialization.envelope import Envelope
from unijob.errors import ConfigurationError, InvalidOption

P = ParamSpec("P")
R = TypeVar("R")
# None comes only from a hook that raises Skip, so type checkers are not to demand a test for it everywhere.
NoneIfSkipped: TypeAlias = Any


# What those who come from Celery, RQ, Dramatiq or Huey will type, and what it is here.
_HABITS = {
    "delay": "enqueue(...)",
    "delay_on_commit": "enqueue(...), which waits for the commit by itself",
    "send": "enqueue(...)",
    "apply_async": "using(wait=..., queue=...).enqueue(...)",
    "send_with_options": "using(wait=..., queue=...).enqueue(...)",
    "schedule": "using(wait=...).enqueue(...)",
    "s": "prepare(...)",
    "si": "prepare(...)",
}


class SendOptions(TypedDict, total=False):
    wait: Duration | None
    wait_until: datetime | None
    queue: str | Callable[..., str] | None
    priority: int | Callable[..., int] | None
    timeout: Duration | None
    expires: Duration | datetime | None
    after_commit: bool | None


class Sender(Generic[P]):
    """A job with options for sending it. `job.using(...)` gives one."""

    def __init__(self, declaration: Declaration, using: dict[str, Any]) -> None:
        self._declaration = declaration
        self._using = using

    @property
    def name(self) -> str:
        """The name that messages carry."""
        return self._declaration.name

    def using(self, **given: Unpack[SendOptions]) -> Sender[P]:
        """A copy with these options, which beat the decorator's and the host's. None takes back an earlier one.

        send_receipt.using(wait=300, priority=0).enqueue(42)
        """
        owner = f"{self.name}.using"
        checks.known(given, SendOptions.__annotations__, owner)
        using = {name: value for name, value in (self._using | dict(given)).items() if value is not None}
        if "wait" in using and "wait_until" in using:
            raise InvalidOption(f"{owner}: wait and wait_until both say when the job runs; give only one.")
        try:
            if "wait" in using:
                using["wait"] = duration("wait", using["wait"])
            if "wait_until" in using:
                using["wait_until"] = checks.instant(using["wait_until"])
        except InvalidOption as error:
            raise InvalidOption(f"{owner}: {error}") from None
        shared = {name: value for name, value in using.items() if not name.startswith("wait")}
        return Sender(self._declaration, using | options.read(shared, owner))

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Envelope | NoneIfSkipped:
        """Send the job. Once this returns, the broker has confirmed it, unless it waits for a transaction."""
        return enqueue(self.prepare(*args, **kwargs))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Envelope | NoneIfSkipped:
        """`enqueue`, without blocking the event loop."""
        return await aenqueue(self.prepare(*args, **kwargs))

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Prepared:
        """Check and encode a call now, to send later by its own `enqueue` or by `unijob.enqueue_all`."""
        return prepare(self._declaration, self._using, args, kwargs)

    def __repr__(self) -> str:
        return f"<unijob job {self.name}>"

    if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name

        def __getattr__(self, name: str) -> NoReturn:
            hint = f" Write job.{_HABITS[name]}." if name in _HABITS else ""
            raise AttributeError(f"A unijob job has no attribute {name!r}.{hint}")


class Job(Sender[P], Hooks, Generic[P, R]):
    """A function that can be enqueued. Calling it runs the function here and now."""

    def __init__(self, declaration: Declaration) -> None:
        super().__init__(declaration, {})
        functools.update_wrapper(self, declaration.function, updated=())

    def _hooked_job(self) -> str:
        return self.name

    def __set_name__(self, owner: type, name: str) -> None:
        function = self._declaration.function
        if function.__qualname__ == f"{owner.__qualname__}.{name}" and not isinstance(function, staticmethod):
            raise ConfigurationError(
                f"{function.__qualname__} is a method, and a worker has no instance to call it on. "
                "Make it a function, or put @staticmethod above @unijob.job."
            )

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = call_plainly(self._declaration, args, kwargs)
        return result


@overload
def job(function: Callable[P, R], /, *, name: str | None = None, **given: Unpack[GivenOptions]) -> Job[P, R]: ...
@overload
def job(*, name: str | None = None, **given: Unpack[GivenOptions]) -> Callable[[Callable[P, R]], Job[P, R]]: ...
def job(function: Any = None, /, *, name: str | None = None, **given: Unpack[GivenOptions]) -> Any:
    """Declare a function, plain or async, as a job. This needs no configuration and no network.

        @unijob.job(queue="mail", priority=2, timeout=30, retry=unijob.Retry(on=ConnectionError))
        def send_receipt(order_id: int) -> None: ...

    Unset options mean the same on every backend: the queue "default", priority 5, no timeout and no retry.
    """
    checks.known(given, [*GivenOptions.__annotations__, "name"], "@unijob.job")

    def declare(function: Callable[P, R]) -> Job[P, R]:
        _require_function(function)
        if name is None and function.__name__ == "<lambda>":
            raise ConfigurationError("A lambda has no name that a worker could find it by; give it name=.")
        if name is None and naming.is_a_wrapper(function):
            raise ConfigurationError(
                f"{naming.origin(function)} is a decorator's inner function, whose name every function under that "
                "decorator shares. Use functools.wraps in the decorator, or give the job name=."
            )
        chosen = checks.job_name(naming.default_name(function) if name is None else name)
        declaration = Declaration(chosen, function, Options(**options.read(given, chosen)), naming.origin(function))
        registry.add(declaration)
        return Job(declaration)

    return declare if function is None else declare(function)


def _require_function(function: Any) -> None:
    if not callable(function) or not hasattr(function, "__qualname__"):
        raise ConfigurationError(
            f"@unijob.job decorates a function, and was given a {type(function).__name__}. "
            'Options go by keyword: @unijob.job(queue="mail").'
        )
    inner = inspect.unwrap(function)
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise ConfigurationError(f"{function.__qualname__} is a generator, whose body no call runs; remove its yield.")
