"""A Huey message as it travels inside a job."""

from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from huey import Huey


class StoredTask(msgspec.Struct, omit_defaults=True):
    data: bytes
    """As the host's serializer made it."""
    due: datetime | None = None
    expires: datetime | None = None
    """The times in `data` have no zone, and the worker's may not be the sender's."""
    retries: int = 0
    retry_delay: float = 0
    """These two are as at the call, for `unijob failed retry`. Huey changes them at each retry."""
    interruptions: int = 0

    def dumps(self) -> bytes:
        return msgspec.json.encode(self)


loads = msgspec.json.Decoder(StoredTask).decode


def of(huey: Huey, message: Any, data: bytes) -> StoredTask:
    """`message` may also be a task, which has the same fields."""
    due = aware(huey, message.eta) if message.eta else None
    expires = aware(huey, message.expires_resolved) if message.expires_resolved else None
    if due and message.expires and not isinstance(message.expires, datetime) and due > datetime.now(UTC):
        # Huey's scheduler starts a duration anew when the task falls due.
        is_a_duration = isinstance(message.expires, timedelta)
        expires = due + (message.expires if is_a_duration else timedelta(seconds=message.expires))
    return StoredTask(data, due, expires, int(message.retries or 0), float(message.retry_delay or 0))


def aware(huey: Huey, moment: datetime) -> datetime:
    return moment.replace(tzinfo=UTC) if huey.utc else moment.astimezone()


def naive(huey: Huey, moment: datetime) -> datetime:
    """Give the moment as this Huey writes it."""
    return moment.astimezone(UTC if huey.utc else None).replace(tzinfo=None)
