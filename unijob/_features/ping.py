"""The message that `unijob check --live` sends. It is answered in the failed set, unless its timeout has passed."""

from collections.abc import Iterator

import msgspec

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.settings import settings
from unijob._middleware import Middleware, middleware_for
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure, Parked
from unijob.errors import MissingKey

PING = "unijob.ping"


def _answer(envelope: Envelope, adapter: Adapter) -> None:
    if not envelope.timeout or _clock.now() <= envelope.enqueued_at + envelope.timeout:
        said = "a worker answered `unijob check --live`; discard this"
        adapter.park(Parked.of(envelope, Failure("Answer", said, "\n".join(_obstacles(envelope, adapter)))))


def _obstacles(envelope: Envelope, adapter: Adapter) -> Iterator[str]:
    """Why this worker would not run the jobs that the message names."""
    try:
        names, _ = msgspec.json.decode(settings().keys.open(envelope).arguments, type=tuple[list[str], object])
    except MissingKey:
        yield "it lacks the encryption key"
        return
    except msgspec.DecodeError:
        return
    if unknown := [name for name in names if not registry.find(name)]:
        yield f"it has not loaded {', '.join(unknown)}"
    for job in filter(None, map(registry.find, names)):
        yield from (str(refusal) for each in middleware_for(job.options) if (refusal := each.refusal(job, adapter)))


class Ping(Middleware):
    control_messages = {PING: _answer}
