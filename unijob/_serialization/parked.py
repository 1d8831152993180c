"""A record in the failed set: the message as it was, and why it stopped."""

from __future__ import annotations

import traceback

import msgspec

from unijob import _clock
from unijob._serialization.envelope import VERSION, Envelope, Instant
from unijob.errors import UnreadableMessage

_MESSAGE_LIMIT = 2_000
_TRACEBACK_LIMIT = 20_000


class Failure(msgspec.Struct, frozen=True):
    """An error as text. `path` is its class's, with the module."""

    type: str
    message: str
    traceback: str = ""
    path: str = ""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    @staticmethod
    def of(error: BaseException) -> Failure:
        try:
            message = str(error)
        except BaseException:
            message = "<this error cannot be printed>"
        frames = error.__traceback__
        while frames and str(frames.tb_frame.f_globals.get("__name__")).startswith(
            ("unijob._execute.", "contextlib", "asyncio.")
        ):
            frames = frames.tb_next  # the traceback starts at the job
        try:
            trace = "".join(traceback.format_exception(type(error), error, frames)) if error.__traceback__ else ""
        except BaseException:
            trace = "".join(traceback.format_tb(frames))
        cls, texts = type(error), (_storable(message, _MESSAGE_LIMIT), _storable(trace, _TRACEBACK_LIMIT))
        return Failure(cls.__name__, *texts, f"{cls.__module__}.{cls.__qualname__}")


class Parked(msgspec.Struct, frozen=True, kw_only=True):
    """A job in the failed set. `job` is None for a message that could not be read."""

    v: int = VERSION
    id: str
    job: str | None
    queue: str
    failed_at: Instant
    error: Failure
    payload: bytes
    sealed: str | None = None

    def __repr__(self) -> str:
        return f"Parked(id={self.id!r}, job={self.job!r}, queue={self.queue!r}, error={str(self.error)!r})"

    @staticmethod
    def of(envelope: Envelope, error: Failure) -> Parked:
        return Parked(
            id=envelope.id,
            job=envelope.job,
            queue=envelope.queue,
            failed_at=_clock.now(),
            error=error,
            payload=envelope.dumps().encode(),
        )

    @staticmethod
    def unreadable(message: bytes, queue: str, reason: str) -> Parked:
        from hashlib import sha256

        error = Failure.of(UnreadableMessage(reason))
        id = sha256(message).hexdigest()[:32]
        return Parked(id=id, job=None, queue=queue, failed_at=_clock.now(), error=error, payload=message)

    def revived(self) -> Envelope:
        """The envelope to send again, due now, with no counts and no expiry. Raises `UnreadableMessage`."""
        envelope = Envelope.loads(self.payload).replace(
            run_at=None,
            attempt=1,
            failures=(),
            crashes=0,
            unknown_since=None,
            expires_at=None,
            debounce_number=None,
            rate_turn=None,
            alone=False,
        )
        if envelope.bridge:  # the count goes on, since it tells this start from the earlier ones
            return envelope.replace(revived=True, resumptions=envelope.resumptions + 1)
        return envelope.replace(resumptions=0).versioned()

    def dumps(self) -> bytes:
        return msgspec.json.encode(self)

    @staticmethod
    def loads(record: bytes, queue: str) -> Parked:
        """Read a record. A damaged one is shown as an unreadable message, so it hides no others."""
        try:
            return msgspec.json.decode(record, type=Parked)
        except (ValueError, RecursionError) as error:
            return Parked.unreadable(record, queue, f"its record in the failed set is damaged ({error})")


def _storable(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
