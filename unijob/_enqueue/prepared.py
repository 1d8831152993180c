"""A call that is checked and encoded, and the envelope that it becomes."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from msgspec import Raw, Struct, structs

from unijob import _clock
from unijob._config import middleware, registry
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._enqueue.routing import Routed, route
from unijob._hooks import context
from unijob._job import checks
from unijob._serialization.arguments import too_large
from unijob._serialization.envelope import VERSION, Envelope, new_id
from unijob.errors import InvalidOption

# More than all of an envelope's other fields can take.
_ROOM_FOR_FIELDS = 2048


class Prepared(Struct, frozen=True, eq=False):
    """A job with its arguments, ready for `unijob.enqueue_all`. Each time it is sent, it is a new job."""

    job: Declaration
    call: tuple[Mapping[str, Any], Sequence[Any], dict[str, Any]]
    """What `using` was given, and the arguments as they were passed."""
    arguments: Raw
    context: Raw
    after_commit: bool
    queue: str
    priority: int
    timeout: timedelta | None
    wait: timedelta | None
    wait_until: datetime | None
    limit_key: str | None
    missing: str | None
    """A carried value that is required, and was not set. Only a schedule, which has no caller, can do without."""
    id: str | None = None

    def __repr__(self) -> str:
        return f"Prepared(job={self.job.name!r}, queue={self.queue!r}, priority={self.priority})"

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return [("job", self.job.name)]

    def replace(self, **changes: object) -> "Prepared":
        return structs.replace(self, **changes)

    def envelope(self) -> Envelope:
        now = _clock.now()
        return Envelope(
            v=VERSION,
            id=self.id or new_id(),
            job=self.job.name,
            queue=self.queue,
            priority=self.priority,
            enqueued_at=now,
            run_at=now + self.wait if self.wait else self.wait_until,
            timeout=self.timeout,
            limit_key=self.limit_key,
            arguments=self.arguments,
            context=self.context,
        )

    def routed(self, envelope: Envelope) -> Routed:
        """Check its envelope, which a hook may have changed, and find its backend."""
        most, job = settings().max_size, self.job
        try:
            registry.require_known(envelope.queue, computed=callable(self.call[0].get("queue", job.options.queue)))
        except InvalidOption as error:
            raise InvalidOption(f"{job.name}: {error}") from None
        near_the_limit = len(envelope.arguments) + len(envelope.context) > most - _ROOM_FOR_FIELDS
        if near_the_limit and len(envelope.dumps().encode()) > most:
            raise too_large(job.name, most)
        adapter, envelope = route(envelope, job.options)
        if job.options.uses_store and (refused := middleware.keeper.refusal(job, adapter)):
            raise refused
        return adapter, envelope


def prepare(
    job: Declaration, using: Mapping[str, Any], args: Sequence[Any], kwargs: dict[str, Any], carried: Raw | None = None
) -> Prepared:
    """`carried` stands in for the caller's context."""
    registry.require_current(job)
    arguments = job.codec.encode(args, kwargs, settings().max_size)
    options = job.options
    queue, priority = using.get("queue", options.queue), using.get("priority", options.priority)
    try:
        if callable(queue):
            queue = _computed("queue", _compute(queue, job, args, kwargs), checks.queue)
        if callable(priority):
            priority = _computed("priority", _compute(priority, job, args, kwargs), checks.priority)
        key = limit_key(job, args, kwargs) if options.limit else None
    except InvalidOption as error:
        raise InvalidOption(f"{job.name}: {error}") from None
    carried, missing = context.capture(job.name) if carried is None else (carried, None)
    return Prepared(
        job=job,
        call=(using, args, kwargs),
        limit_key=key,
        arguments=arguments,
        context=carried,
        missing=missing,
        after_commit=using.get("after_commit", options.after_commit),
        queue=queue,
        priority=priority,
        timeout=using.get("timeout", options.timeout),
        wait=using.get("wait"),
        wait_until=using.get("wait_until"),
    )


def limit_key(job: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    key = job.options.limit and job.options.limit.key
    return job.codec.digest(_compute(key, job, args, kwargs), settings().max_size) if key else None


def _computed(option: str, value: object, check: Callable[[object], object]) -> object:
    """An error does not show the value, since it comes from the arguments."""
    try:
        return check(value)
    except InvalidOption as error:
        raise InvalidOption(str(error).replace(f"{option}={value!r}", f"its computed {option}")) from None


def _compute(option: Any, job: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """Call an option's function with the job's arguments, the same however the caller spelt them."""
    bound = job.codec.bind(args, kwargs)
    bound.apply_defaults()
    if checks.accepts(option, *bound.args, **bound.kwargs):
        return option(*bound.args, **bound.kwargs)
    if checks.accepts(option, *args, **kwargs):  # it takes only what was passed
        return option(*args, **kwargs)
    raise InvalidOption(
        f"a function for queue, priority or key has to take the job's arguments, {job.codec.signature}."
    )
