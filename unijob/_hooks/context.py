"""Values that travel from the enqueuer to the job."""

import hashlib
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field, replace
from typing import Any, overload

import msgspec

from unijob._config.settings import settings
from unijob._job import checks
from unijob._runtime import runtime
from unijob._serialization import values
from unijob._serialization.annotated import AnnotatedClasses
from unijob._serialization.arguments import too_large
from unijob._serialization.envelope import ABSENT, Envelope
from unijob.errors import ConfigurationError

log = logging.getLogger("unijob")

_NO_CLASSES = AnnotatedClasses()
_NOTHING_TO_RESTORE = nullcontext()


@dataclass(frozen=True)
class Carried:
    """One call of `carry`."""

    get: Callable[[], Any]
    restore: Callable[[Any], object]
    required: bool
    distinct: bool | None
    variable: ContextVar[Any] | None
    declared_at: str | None
    """The file and line of the call, or None for what an integration carries by default."""

    @property
    def is_undecided(self) -> bool:
        return self.distinct is None and not self.required

    @contextmanager
    def set_to(self, value: object) -> Iterator[None]:
        """Put a value in place by `restore`, for the length of the block."""
        earlier = self.get()
        if earlier is None and value is None:
            yield
            return
        scope = self.restore(value)
        if isinstance(scope, AbstractContextManager):
            with scope:
                yield
            return
        try:
            yield
        finally:
            self.restore(earlier)


@dataclass
class _Carrying:
    by_name: dict[str, Carried] = field(default_factory=dict)
    asked_about: set[str] = field(default_factory=set)
    """The names for which the log has asked whether they are distinct."""


def _carried() -> dict[str, Carried]:
    return runtime[_Carrying].by_name


_set_by_functions: ContextVar[tuple[tuple[Carried, object], ...]] = ContextVar("unijob.restored", default=())
_handed_down: ContextVar[tuple[tuple[Carried, object, object], ...]] = ContextVar("unijob.handed_down", default=())


@overload
def carry(what: ContextVar[Any], /, *, required: bool = False, distinct: bool | None = None) -> None: ...
@overload
def carry(
    what: str,
    /,
    *,
    get: Callable[[], Any],
    restore: Callable[[Any], object],
    required: bool = False,
    distinct: bool | None = None,
) -> None: ...
def carry(
    what: Any, /, *, get: Any = None, restore: Any = None, required: bool = False, distinct: bool | None = None
) -> None:
    """Send a value along with every job, as it is at the call.

        tenant = contextvars.ContextVar("tenant")
        unijob.carry(tenant, required=True)
        unijob.carry("language", get=get_language, restore=set_language, distinct=False)

    A job, its hooks, its record loaders, its retries and its child jobs see the enqueuer's value, and never that of
    the job before. `restore` either sets the value, and is then called again with the earlier one, or returns a
    context manager. None stands for no value. With `required`, an enqueue without one is refused.

    Calls that differ in a carried value are different work, so a debounce or `on_conflict="discard"` never drops one
    for the other. Give `distinct=False` for a value that does not count, such as a request's id.
    """
    if distinct is not None:
        checks.flag("distinct", distinct)
    caller = sys._getframe(1)
    declared_at = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    if isinstance(what, ContextVar) and get is None and restore is None:
        name, new = what.name, Carried(lambda: what.get(None), what.set, required, distinct, what, declared_at)
    elif isinstance(what, str) and callable(get) and callable(restore):
        name, new = what, Carried(get, restore, required, distinct, None, declared_at)
    else:
        raise ConfigurationError('carry takes a ContextVar, or a name with two functions: carry("x", get=, restore=).')
    old = _carried().get(name)
    _carried()[name] = _merged(name, old, new) if old else new


def carry_by_default(name: str, *, get: Callable[[], Any], restore: Callable[[Any], object], distinct: bool) -> None:
    """For an integration. The application's own `carry` of that name takes its place, whichever comes first."""
    default = Carried(get, restore, False, distinct, None, None)
    own = _carried().get(name)
    _carried()[name] = _merged(name, default, own) if own else default


def _merged(name: str, old: Carried, new: Carried) -> Carried:
    """One value may be carried twice, and then both calls hold. Two values cannot have one name."""
    if old.declared_at is None:
        return replace(new, distinct=old.distinct) if new.distinct is None else new
    variable = new.variable
    same_source = variable is old.variable if variable else (new.get, new.restore) == (old.get, old.restore)
    if not same_source and new.declared_at != old.declared_at:
        raise ConfigurationError(
            f"Another value is already carried as {name!r}, by {old.declared_at}. Give one of them another name."
        )
    if None not in (old.distinct, new.distinct) and old.distinct != new.distinct:
        raise ConfigurationError(
            f"{name!r} is already carried with distinct={old.distinct}, by {old.declared_at}. Give both the same."
        )
    distinct = old.distinct if new.distinct is None else new.distinct
    merged = replace(new, required=old.required or new.required, distinct=distinct)
    if variable and old.variable:
        # A module that is loaded twice makes its variable twice, and the one that is set should be sent.
        return replace(merged, get=old.get if same_source else lambda: variable.get(old.get()))
    return merged


def capture(job: str) -> tuple[msgspec.Raw, str | None]:
    """The carried values, and the name of a required one that is not set."""
    if not _carried():
        return ABSENT, None
    found = _encoded(job, _carried())
    missing = next((name for name, carried in _carried().items() if carried.required and name not in found), None)
    if not found:
        return ABSENT, missing
    return msgspec.Raw(msgspec.json.encode(found)), missing


def _encoded(job: str, wanted: dict[str, Carried]) -> dict[str, Any]:
    found, encoder = {}, values.Encoder(settings().max_size)
    for name, carried in wanted.items():
        value = _current_value(carried)
        if value is None:
            continue
        try:
            found[name] = encoder.encode(value, _NO_CLASSES)
        except values.Refused as refused:
            raise refused.explain(f"{job}: the carried value {name}") from None
        except values.TooLarge:
            raise too_large(job, settings().max_size) from None
    return found


def _current_value(carried: Carried) -> object:
    value = carried.get()
    for handed, unset, runs_value in _handed_down.get():
        if handed is carried and value == unset:
            return runs_value
    return value


def hand_down(carried: Carried, value: object) -> None:
    """From here on, give child jobs the run's value wherever `get` says what it says now, without that value."""
    _handed_down.set((*_handed_down.get(), (carried, carried.get(), value)))


def current_key(job: str) -> str | None:
    """A hash of the caller's carried values that make its call different work, or None if none of those is set."""
    counting = {name: carried for name, carried in _carried().items() if carried.distinct is not False}
    found = _encoded(job, counting)
    if not found:
        return None
    asked_about = runtime[_Carrying].asked_about
    for name in found.keys() - asked_about:
        if counting[name].is_undecided:
            asked_about.add(name)
            log.warning("%s", _question(name, job))
    text = msgspec.json.encode(found, order="sorted")
    return settings().keys.blind(hashlib.sha256(text).hexdigest()[:32])


def open_questions(job: str) -> list[str]:
    """For `check`: a sentence for each value that counts for this job only because nobody has said whether it does."""
    return [_question(name, job) for name, carried in _carried().items() if carried.is_undecided]


def _question(name: str, job: str) -> str:
    return (
        f"Calls of {job} that differ in the carried value {name!r} count as different work, so none is dropped for "
        "another. If that is meant, as for a tenant, give carry distinct=True. If not, as for a request's id, give "
        "distinct=False."
    )


def stored(envelope: Envelope) -> dict[str, Any]:
    """Its carried values, as they are encoded."""
    return msgspec.json.decode(envelope.context or b"{}", type=dict[str, Any])


def with_value(envelope: Envelope, name: str, plain_json: object) -> Envelope:
    return envelope.replace(context=msgspec.Raw(msgspec.json.encode(stored(envelope) | {name: plain_json})))


def current_values() -> dict[str, Any]:
    return {name: _current_value(carried) for name, carried in _carried().items()}


def fresh() -> Context:
    """A copy of this context, in which no carried variable is set."""
    if not _carried():
        return copy_context()
    carried = {each.variable for each in _carried().values() if each.variable}
    if not carried:
        return copy_context()
    context = Context()
    for variable, value in copy_context().items():
        if variable not in carried:
            context.run(variable.set, value)
    return context


def restored(envelope: Envelope) -> AbstractContextManager[None]:
    """Inside a `fresh` context, put the envelope's values in place."""
    return _restored(envelope) if _carried() else _NOTHING_TO_RESTORE


@contextmanager
def _restored(envelope: Envelope) -> Iterator[None]:
    found = stored(envelope)
    by_functions = []

    def place(name: str) -> tuple[bool, bool]:
        """Plain values go first, since loading a record may depend on one. The application's own overrule defaults."""
        return isinstance(found.get(name), dict | list), _carried()[name].declared_at is not None

    with ExitStack() as undo:
        for name in sorted(_carried(), key=place):
            carried = _carried()[name]
            value = values.decode(found.get(name), _NO_CLASSES)
            if not carried.variable:
                undo.enter_context(carried.set_to(value))
                by_functions.append((carried, value))
            elif value is not None:
                carried.variable.set(value)
        _set_by_functions.set(tuple(by_functions))
        _handed_down.set(())
        yield


def set_by_functions() -> tuple[tuple[Carried, object], ...]:
    """The values of this run that a `restore` function has set.

    Such a value may belong to the thread, so it has to be set again on any other thread that works for the run.
    """
    return _set_by_functions.get()
