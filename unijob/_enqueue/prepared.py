"""A call that is checked and encoded, and the envelope that it becomes."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from msgspec import Raw, Struct, structs

from unijob import _clock
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._hooks import context
from unijob._job import checks
from unijob._middleware import middleware_for
from unijob._serialization.envelope import VERSION, Envelope, new_id
from unijob.errors import InvalidOption


class Prepared(Struct, frozen=True, eq=False):
    """A job with its arguments, ready for `unijob.enqueue_all`. Each time it is sent, it is a new job."""

    job: Declaration
    using: Mapping[str, Any]
    call: tuple[Sequence[Any], dict[str, Any]]
    """The arguments as they were passed."""
    arguments: Raw
    context: Raw
    after_commit: bool
    queue: str
    priority: int
    timeout: timedelta | None
    wait: timedelta | None
    wait_until: datetime | None
    fields: dict[str, Any]
    """What middleware adds to its envelope."""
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
        envelope = Envelope(
            v=VERSION,
            id=self.id or new_id(),
            job=self.job.name,
            queue=self.queue,
            priority=self.priority,
            enqueued_at=now,
            run_at=now + self.wait if self.wait else self.wait_until,
            timeout=self.timeout,
            arguments=self.arguments,
            context=self.context,
        )
        return envelope.replace(**self.fields) if self.fields else envelope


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
            queue = _computed("queue", registry.compute(queue, job, args, kwargs), checks.queue)
        if callable(priority):
            priority = _computed("priority", registry.compute(priority, job, args, kwargs), checks.priority)
        fields: dict[str, Any] = {}
        for middleware in middleware_for(options):
            fields |= middleware.fields(job, args, kwargs)
    except InvalidOption as error:
        raise InvalidOption(f"{job.name}: {error}") from None
    carried, missing = context.capture(job.name) if carried is None else (carried, None)
    return Prepared(
        job=job,
        using=using,
        call=(args, kwargs),
        fields=fields,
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


def _computed(option: str, value: object, check: Callable[[object], object]) -> object:
    """An error does not show the value, since it comes from the arguments."""
    try:
        return check(value)
    except InvalidOption as error:
        raise InvalidOption(str(error).replace(f"{option}={value!r}", f"its computed {option}")) from None
