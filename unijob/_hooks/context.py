"""Values that travel from the enqueuer to the job."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, overload

import msgspec

from unijob._config.settings import settings
from unijob._runtime import runtime
from unijob._serialization import values
from unijob._serialization.annotated import AnnotatedClasses
from unijob._serialization.arguments import too_large
from unijob._serialization.envelope import ABSENT, Envelope
from unijob.errors import ConfigurationError

_NO_CLASSES = AnnotatedClasses()


@dataclass(frozen=True)
class _Carried:
    get: Callable[[], Any]
    restore: Callable[[Any], object]
    required: bool
    variable: ContextVar[Any] | None = None


@dataclass
class _Carrying:
    by_name: dict[str, _Carried] = field(default_factory=dict)


def _carried() -> dict[str, _Carried]:
    return runtime[_Carrying].by_name


@overload
def carry(what: ContextVar[Any], /, *, required: bool = False) -> None: ...
@overload
def carry(
    what: str, /, *, get: Callable[[], Any], restore: Callable[[Any], object], required: bool = False
) -> None: ...
def carry(what: Any, /, *, get: Any = None, restore: Any = None, required: bool = False) -> None:
    """Send a value along with every job, as it is at the call.

        tenant = contextvars.ContextVar("tenant")
        unijob.carry(tenant, required=True)
        unijob.carry("language", get=get_language, restore=set_language)

    A job, its hooks, its record loaders, its retries and its child jobs see the enqueuer's value, and never that of
    the job before. `restore` either sets the value, and is then called again with the earlier one, or returns a
    context manager. None stands for no value. With `required`, an enqueue without one is refused.
    """
    if isinstance(what, ContextVar) and get is restore is None:
        # A module that is loaded twice makes its variable twice, and the one that is set should be sent.
        other = _carried().get(what.name)
        get_other = other.get if other and other.variable and other.variable is not what else lambda: None
        _carried()[what.name] = _Carried(lambda: what.get(get_other()), what.set, required, what)
    elif isinstance(what, str) and callable(get) and callable(restore):
        _carried()[what] = _Carried(get, restore, required)
    else:
        raise ConfigurationError('carry takes a ContextVar, or a name with two functions: carry("x", get=, restore=).')


def capture(job: str) -> tuple[msgspec.Raw, str | None]:
    """The carried values, and the name of a required one that is not set."""
    if not _carried():
        return ABSENT, None
    found, missing, encoder = {}, None, values.Encoder(settings().max_size)
    for name, carried in _carried().items():
        if (value := carried.get()) is not None:
            try:
                found[name] = encoder.encode(value, _NO_CLASSES)
            except values.Refused as refused:
                raise refused.explain(f"{job}: the carried value {name}") from None
            except values.TooLarge:
                raise too_large(job, settings().max_size) from None
        elif carried.required:
            missing = missing or name
    return msgspec.Raw(msgspec.json.encode(found)) if found else ABSENT, missing


def stored(envelope: Envelope) -> dict[str, Any]:
    """Its carried values, as they are encoded."""
    return msgspec.json.decode(envelope.context or b"{}", type=dict[str, Any])


def with_value(envelope: Envelope, name: str, plain_json: object) -> Envelope:
    return envelope.replace(context=msgspec.Raw(msgspec.json.encode(stored(envelope) | {name: plain_json})))


def current_values() -> dict[str, Any]:
    return {name: carried.get() for name, carried in _carried().items()}


def fresh() -> Context:
    """A copy of this context, in which no carried variable is set."""
    carried = _carried() and {each.variable for each in _carried().values() if each.variable}
    if not carried:
        return copy_context()
    context = Context()
    for variable, value in copy_context().items():
        if variable not in carried:
            context.run(variable.set, value)
    return context


def restored(envelope: Envelope) -> AbstractContextManager[None]:
    """Inside a `fresh` context, put the envelope's values in place."""
    return _restored(envelope) if _carried() else nullcontext()


@contextmanager
def _restored(envelope: Envelope) -> Iterator[None]:
    found = stored(envelope)
    with ExitStack() as undo:
        # Plain values first: loading a record may depend on one, such as the tenant.
        for name in sorted(_carried(), key=lambda name: isinstance(found.get(name), dict | list)):
            carried = _carried()[name]
            value = values.decode(found.get(name), _NO_CLASSES)
            if carried.variable:
                if value is not None:
                    carried.variable.set(value)
            elif (earlier := carried.get()) is not None or value is not None:
                if isinstance(scope := carried.restore(value), AbstractContextManager):
                    undo.enter_context(scope)
                else:
                    undo.callback(carried.restore, earlier)
        yield
