"""Which backend a job goes to. That is asked anew at every send, so an old backend drains."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._enqueue.refusal import check_capabilities, refusals
from unijob._job.options import Options
from unijob._middleware import handler_for
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob.errors import ConfigurationError

log = logging.getLogger("unijob")


class Routed(Struct):
    adapter: Adapter
    envelope: Envelope
    backend: str
    """The adapter's name in `configure`."""


def route(envelope: Envelope, options: Options) -> Routed:
    """The job's backend, and the envelope as that can honour it."""
    name = options.backend(envelope) if callable(options.backend) else options.backend
    try:
        adapter = settings().named(str(name))
    except ConfigurationError as error:
        raise ConfigurationError(f"{envelope.job}: {error}") from None
    return Routed(adapter, check_capabilities(envelope, options, adapter), str(name))


def by_backend(jobs: Iterable[Routed]) -> dict[Adapter, list[Envelope]]:
    grouped: dict[Adapter, list[Envelope]] = defaultdict(list)
    for job in jobs:
        grouped[job.adapter].append(job.envelope)
    return grouped


def backends_of(options: Options) -> list[str]:
    """The names of all that a job may go to."""
    return settings().names if callable(options.backend) else [options.backend]


def send_again(here: Adapter, envelope: Envelope, *, front: bool = False) -> None:
    """Send on a job that was accepted earlier. If the backend on its route does not take it, it stays `here`."""
    current = settings()
    if not (envelope.run_at or envelope.returned):
        envelope = envelope.replace(resent_at=_clock.now())
    if current.backends and not handler_for(envelope):
        try:
            routed = route(envelope, registry.options_of(envelope.job))
            there, fitted = routed.adapter, routed.envelope
            if there is not here and not there.in_process:
                return there.resend([current.keys.seal(fitted)], front=front)
        except Exception as error:
            log.warning("%s[%s] stays on %s. %s", envelope.job, envelope.id, here.name, Failure.of(error))
    return here.resend([current.keys.seal(envelope)], front=front)


def refused_on_its_routes(job: Declaration) -> Iterator[str]:
    """What would be refused of a job's own options, on any backend that it may go to."""
    for name in backends_of(job.options):
        try:
            yield from refusals(job, settings().named(name))
        except ConfigurationError as error:
            yield f"{job.name}: {error}"
