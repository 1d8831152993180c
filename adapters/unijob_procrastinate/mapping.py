"""How a job stands in Procrastinate's table: its queue's name, its priority, its delay and its arguments."""

import hashlib
from datetime import datetime

from unijob.adapter import PRIORITIES, Envelope

TASK = "unijob.run"

DELAYED = len(PRIORITIES)
"""A delayed job's priority is this much lower, and so below 0, until a worker finds it due.

That keeps it out of the index of ready jobs, where each fetch would have to read past it.
"""

_START = "unijob."
# Procrastinate notifies a channel that is named after the queue, and PostgreSQL refuses a name of over 63 bytes.
CHANNEL_START = "procrastinate_queue_v1#"
_LONGEST_NAME = 63 - len(CHANNEL_START)
_DIGEST_LENGTH = 16


class Namespace:
    """The queues of one prefix. A prefix has no colon, and one follows it, so no two namespaces overlap."""

    def __init__(self, prefix: str | None) -> None:
        self.start = f"{_START}{prefix or ''}:"

    def full_name(self, queue: str) -> str:
        return self.start + queue

    def stored_name(self, queue: str) -> str:
        """Give Procrastinate's name for the queue. A long one ends in a digest, and its jobs hold the full name."""
        name = self.full_name(queue)
        if len(name) <= _LONGEST_NAME:
            return name
        digest = hashlib.sha256(name.encode()).hexdigest()[:_DIGEST_LENGTH]
        return f"{name[: _LONGEST_NAME - _DIGEST_LENGTH - 1]}~{digest}"

    def queue_of(self, full_name: str) -> str | None:
        """It gives None for a queue of another namespace."""
        return full_name.removeprefix(self.start) if full_name.startswith(self.start) else None


def prefix_of(full_name: str) -> str:
    return full_name.removeprefix(_START).partition(":")[0]


def as_row(envelope: Envelope, namespace: Namespace, now: datetime) -> dict[str, object]:
    is_delayed = envelope.run_at is not None and envelope.run_at > now
    priority = PRIORITIES[-1] - envelope.priority  # Procrastinate runs the largest first
    return {
        "queue_name": namespace.stored_name(envelope.queue),
        "priority": priority - DELAYED if is_delayed else priority,
        "scheduled_at": envelope.run_at if is_delayed else None,
        "args": {
            # These two are for people who look at the table.
            "job": envelope.job,
            "id": envelope.id,
            "queue": namespace.full_name(envelope.queue),
            "envelope": envelope.dumps(),
        },
    }
