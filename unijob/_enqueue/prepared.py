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
from unijob._serialization.previous import takes_previous
from unijob.errors import InvalidOption


class Prepared(Struct, frozen=True, eq=False):
    """A job with its arguments, ready to be sent. Each time it is sent, it is a new job."""

    job: Declaration
    using: Mapping[str, Any]
    call: tuple[Sequence[Any], dict[str, Any]]
    """These are the arguments as they were passed."""
    arguments: Raw
    context: Raw
    after_commit: bool
    queue: str
    priority: int
    timeout: timedelta | None
    wait: timedelta | None
    wait_until: datetime | None
    expires: timedelta | datetime | None
    takes_previous: bool
    fields: dict[str, Any]
    """Middleware adds these to its envelope."""
    missing: str | None
    """This names a required carried value that was not set. Only a schedule, which has no caller, can do without."""
    id: str | None = None

    def __repr__(self) -> str:
        return f"Prepared(job={self.job.name!r}, queue={self.queue!r}, priority={self.priority})"

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return [("job", self.job.name)]

    def enqueue(self) -> Envelope | Any:
        """Send it, as `job.enqueue` would have. It gives None if a hook has skipped the job."""
        from unijob._enqueue.enqueue import enqueue

        return enqueue(self)

    async def aenqueue(self) -> Envelope | Any:
        """`enqueue`, without blocking the event loop."""
        from unijob._enqueue.aenqueue import aenqueue

        return await aenqueue(self)

    def replace(self, **changes: object) -> "Prepared":
        return structs.replace(self, **changes)

    def envelope(self) -> Envelope:
        """Make the envelope of one call, which is now."""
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
            **self.fields,
        )
        if self.expires:
            envelope = envelope.replace(expires_at=self._expiry(now, due=envelope.run_at or now))
        return envelope.versioned() if self.fields or self.expires else envelope

    def _expiry(self, now: datetime, due: datetime) -> datetime | None:
        """A duration counts from when the job may first start, which is after its delay and its debounce."""
        if isinstance(self.expires, timedelta):
            debounce = self.job.options.debounce
            if debounce:
                due = max(due, now + debounce.wait)
            return max(due, now) + self.expires
        # A host accepts such a task, and is told when it has expired.
        if self.expires and (self.wait or self.wait_until) and self.expires <= due and not self.job.bridge:
            raise InvalidOption(f"{self.job.name}: it would expire before it is due; give a later expires.")
        return self.expires


def prepare(
    job: Declaration, using: Mapping[str, Any], args: Sequence[Any], kwargs: dict[str, Any], carried: Raw | None = None
) -> Prepared:
    """Check and encode a call. If `carried` is given, it stands in for the caller's context."""
    registry.require_current(job)
    arguments = job.codec.encode(args, kwargs, settings().max_size)
    return prepare_encoded(job, using, args, kwargs, arguments, carried, incomplete=takes_previous(arguments))


def prepare_encoded(
    job: Declaration,
    using: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    arguments: Raw,
    carried: Raw | None,
    *,
    incomplete: bool = False,
) -> Prepared:
    """Do the rest of `prepare`, for a call whose `arguments` are encoded already."""
    options = job.options
    queue = using.get("queue", options.queue)
    priority = using.get("priority", options.priority)
    try:
        if callable(queue):
            queue = _computed("queue", registry.compute(queue, job, args, kwargs), checks.queue)
        if callable(priority):
            priority = _computed("priority", registry.compute(priority, job, args, kwargs), checks.priority)
        fields: dict[str, Any] = {}
        if not incomplete:  # otherwise a worker computes them, once it has all the arguments
            for middleware in middleware_for(options):
                fields |= middleware.fields(job, args, kwargs)
    except InvalidOption as error:
        raise InvalidOption(f"{job.name}: {error}") from None
    missing = None
    if carried is None:
        carried, missing = context.capture(job.name)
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
        expires=using.get("expires", options.expires),
        takes_previous=incomplete,
    )


def _computed(option: str, value: object, check: Callable[[object], object]) -> object:
    """Check what an option's function has returned. An error does not show it, since it comes from the arguments."""
    try:
        return check(value)
    except InvalidOption as error:
        raise InvalidOption(str(error).replace(f"{option}={value!r}", f"its computed {option}")) from None
