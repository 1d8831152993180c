"""The message that `unijob check --live` sends. It is answered in the failed set, unless its timeout has passed."""

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._middleware import Middleware
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure, Parked

PING = "unijob.ping"


def _answer(envelope: Envelope, adapter: Adapter) -> None:
    if not envelope.timeout or _clock.now() <= envelope.enqueued_at + envelope.timeout:
        adapter.park(Parked.of(envelope, Failure("Answer", "a worker answered `unijob check --live`; discard this")))


class Ping(Middleware):
    control_messages = {PING: _answer}
