"""The envelope: one job as versioned JSON."""

from __future__ import annotations

import os
import re
import time
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta, Raw

from unijob._real_time import Real, real_datetime
from unijob.errors import UnreadableMessage

VERSION = 1
NEWEST_VERSION = 3
"""An envelope has a later version only if an earlier worker would run it wrongly. That worker parks it."""
DEFAULT_QUEUE = "default"
DEFAULT_PRIORITY = 5
PRIORITIES = range(10)

# Names end up in brokers' keys and in logs, so a message cannot bring just any text.
QUEUE_NAME = re.compile(r"\A[A-Za-z0-9_.:-]{1,100}\Z")
JOB_ID = re.compile(r"\A[A-Za-z0-9_-]{1,64}\Z")
JOB_NAME = re.compile(r"\A[\w.:/<>@+-]{1,200}\Z")

ABSENT = Raw()
"""An optional part that is not there. Only this very object is left out of the text."""

if TYPE_CHECKING:
    Instant = datetime
else:
    Instant = Annotated[Real.datetime, Meta(tz=True)]
Count = Annotated[int, Meta(ge=0)]


class Envelope(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One enqueued job. Its `id` stays the same through retries; its repr shows no arguments."""

    v: int
    # Early in the text, so that stores which order equal due times by content keep the order of sending.
    id: Annotated[str, Meta(pattern=JOB_ID.pattern)]
    job: Annotated[str, Meta(pattern=JOB_NAME.pattern)]
    queue: Annotated[str, Meta(pattern=QUEUE_NAME.pattern)]
    priority: Annotated[int, Meta(ge=0, le=9)]
    enqueued_at: Instant
    run_at: Instant | None = None
    resent_at: Instant | None = None
    """When it was last sent again without a wait."""
    timeout: timedelta | None = None
    attempt: Annotated[int, Meta(ge=1)] = 1
    failures: tuple[Count, ...] = ()
    crashes: Count = 0
    alone: bool = False
    """Whether its next run is to have a process to itself."""
    returned: bool = False
    """Whether it comes back from the store, where it waited out a pause."""
    unknown_since: Instant | None = None
    resumptions: Count = 0
    context_key: str | None = None
    """A hash of the carried values that make it different work from a job that has others."""
    limit_key: str | None = None
    rate_key: str | None = None
    rate_turn: str | None = None
    """Its entry in a rate's waitlist, from when that sends it on until it starts."""
    expires_at: Instant | None = None
    debounce_key: str | None = None
    debounce_number: int | None = None
    flow: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,64}:[0-9]{1,7}\Z")] | None = None
    """Its flow's id, and its position in that flow's plan."""
    bridge: str | None = None
    """For a host's own task, the name of its bridge. Its one argument is then the host's message."""
    revived: bool = False
    """Whether it is a bridged task that `unijob failed retry` has sent, whose count and age start anew."""
    no_retry: str | None = None
    """Why a bridged task that is parked cannot be sent again."""
    arguments: Raw
    context: Raw = ABSENT
    progress: Raw = ABSENT
    sealed: str | None = None
    headers: Raw = ABSENT
    """What the host's own code added to the message at the call, such as a tenant. Every later message has them too."""
    # Fields from a later release. They stand beside the others in the text.
    unknown_fields: dict[str, Raw] = {}

    def __repr__(self) -> str:
        return (
            f"Envelope(id={self.id!r}, job={self.job!r}, queue={self.queue!r}, "
            f"priority={self.priority}, run_at={self.run_at!r})"
        )

    def __hash__(self) -> int:
        return hash(self.id)

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return [(name, getattr(self, name)) for name in ("id", "job", "queue", "priority", "run_at")]

    @property
    def due_at(self) -> datetime:
        """When it could first have started its next run."""
        return max(filter(None, [self.enqueued_at, self.run_at, self.resent_at]))

    def replace(self, **changes: object) -> Envelope:
        return msgspec.structs.replace(self, **changes)

    def versioned(self) -> Envelope:
        """With the lowest format version that can carry it."""
        if self.bridge:
            version = 3
        elif self.expires_at or self.debounce_key or self.flow:
            version = 2
        else:
            version = VERSION
        return self.replace(v=version)

    def begun(self) -> Envelope:
        """As it is sent on once its first run has begun, whatever cut that off. It no longer expires."""
        return self.replace(expires_at=None).versioned() if self.expires_at else self

    def host_headers(self) -> dict[str, Any]:
        return msgspec.json.decode(self.headers) if self.headers else {}

    def with_headers(self, headers: dict[str, Any]) -> Envelope:
        return self.replace(headers=Raw(msgspec.json.encode(headers, enc_hook=str))) if headers else self

    def dumps(self) -> str:
        if not self.unknown_fields:
            return _encode(self).decode()
        known = _decode_fields(_encode(self.replace(unknown_fields={})))
        return _encode(known | self.unknown_fields).decode()

    @staticmethod
    def loads(payload: str | bytes) -> Envelope:
        try:
            # Decoded first, since msgspec checks no text that it passes over.
            text = payload.decode() if isinstance(payload, bytes) else payload
            try:
                envelope = _decode(text)
                if envelope.v in _VERSIONS and not envelope.unknown_fields:
                    return envelope
            except msgspec.ValidationError:
                pass
            return _from_another_release(text)
        except (ValueError, RecursionError) as error:
            raise UnreadableMessage(f"it is not a unijob envelope ({error})") from error


def _from_another_release(text: str) -> Envelope:
    """Keep the fields that this one does not know, or say what is wrong."""
    fields = _decode_fields(text)
    if (version := _decode_version(fields.get("v", b"null"))) not in _VERSIONS:
        found = "it has no format version" if version is None else f"it has format version {version}"
        raise UnreadableMessage(f"{found}, and this release of unijob reads up to version {NEWEST_VERSION}")
    unknown = {name: fields.pop(name) for name in list(fields) if name not in _FIELDS}
    return _decode(_encode(fields)).replace(unknown_fields=unknown)


def new_id() -> str:
    """32 hex digits that sort by time of creation."""
    return f"{time.time_ns():016x}{os.urandom(8).hex()}"


def is_own_id(id: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{32}", id))


_VERSIONS = range(VERSION, NEWEST_VERSION + 1)
_FIELDS = frozenset(Envelope.__struct_fields__) - {"unknown_fields"}
_encode = msgspec.json.Encoder(enc_hook=real_datetime).encode
_decode = msgspec.json.Decoder(Envelope).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_version = msgspec.json.Decoder(int | None).decode
