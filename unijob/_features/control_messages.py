"""Messages that unijob sends to its own workers. No hook or listener sees them, and they follow no route."""

from collections.abc import Callable
from datetime import timedelta

import msgspec

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._serialization.envelope import DEFAULT_PRIORITY, VERSION, Envelope, new_id
from unijob._serialization.parked import Failure, Parked

PING = "unijob.ping"
"""What `unijob check --live` sends. It is answered in the failed set, unless its timeout has passed."""


def message(name: str, adapter: Adapter, queue: str, wait: timedelta, content: object = ([], {})) -> Envelope:
    """It passes any backlog, where the backend has priorities."""
    now = _clock.now()
    return Envelope(
        v=VERSION,
        id=new_id(),
        job=name,
        queue=queue,
        priority=0 if adapter.capabilities(queue).priority else DEFAULT_PRIORITY,
        enqueued_at=now,
        run_at=now + wait if wait else None,
        arguments=msgspec.Raw(msgspec.json.encode(content)),
    )


def _answer(envelope: Envelope, adapter: Adapter) -> None:
    if not envelope.timeout or _clock.now() <= envelope.enqueued_at + envelope.timeout:
        adapter.park(Parked.of(envelope, Failure("Answer", "a worker answered `unijob check --live`; discard this")))


handlers: dict[str, Callable[[Envelope, Adapter], None]] = {PING: _answer}
"""After a `BrokerError`, one is called again."""
