"""Finding the backend that a job goes to. That is asked anew at every send, so an old backend drains."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._enqueue.callers_context import in_callers_context
from unijob._enqueue.refusal import check_capabilities, refusals
from unijob._job.options import Options
from unijob._middleware import handler_for
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob.errors import ConfigurationError

log = logging.getLogger("unijob")


class Routed(Struct):
    """A job with the backend that it goes to."""

    adapter: Adapter
    envelope: Envelope
    backend: str
    """This is the adapter's name in `configure`."""


def route(envelope: Envelope, options: Options) -> Routed:
    """Find the job's backend, and fit the envelope to what that can honour."""
    name = backend_for(envelope, options)
    try:
        adapter = settings().named(name)
    except ConfigurationError as error:
        raise ConfigurationError(f"{envelope.job}: {error}") from None
    if tasks := registry.bridge_named(envelope.bridge):
        adapter = tasks.adapter_for(adapter)
    return Routed(adapter, check_capabilities(envelope, options, adapter), name)


def backend_for(envelope: Envelope, options: Options) -> str:
    """The name of the backend on a job's route."""
    if callable(options.backend):
        return str(in_callers_context(envelope, options.backend))
    return options.backend


def by_backend(jobs: Iterable[Routed]) -> dict[Adapter, list[Envelope]]:
    grouped: dict[Adapter, list[Envelope]] = defaultdict(list)
    for job in jobs:
        grouped[job.adapter].append(job.envelope)
    return grouped


def backends_of(options: Options) -> list[str]:
    """Name all the backends that a job may go to."""
    return settings().names if callable(options.backend) else [options.backend]


def route_again(here: Adapter, envelope: Envelope) -> tuple[Adapter, Envelope]:
    """Find where a job that was accepted earlier goes now. It stays `here` if its route fails or cannot take it."""
    if not settings().backends or handler_for(envelope):
        return here, envelope
    try:
        routed = route(envelope, registry.options_of(envelope.job))
    except Exception as error:  # a function for its backend may raise anything
        _log_staying(here, envelope, error)
        return here, envelope
    if routed.adapter is here or routed.adapter.in_process:
        return here, envelope
    return routed.adapter, routed.envelope


def send_again(here: Adapter, envelope: Envelope, *, front: bool = False) -> None:
    """Send on a job that was accepted earlier. If the backend on its route does not take it, it stays `here`."""
    keys = settings().keys
    # Its latency counts from now, unless it has a time of its own, or keeps its place after a pause.
    if not (envelope.run_at or envelope.returned):
        envelope = envelope.replace(resent_at=_clock.now())
    there, fitted = route_again(here, envelope)
    if there is not here:
        try:
            there.resend([keys.seal(fitted)], front=front)
            return
        except Exception as error:
            _log_staying(here, envelope, error)
    here.resend([keys.seal(envelope)], front=front)


def _log_staying(here: Adapter, envelope: Envelope, error: Exception) -> None:
    log.warning("%s[%s] stays on %s. %s", envelope.job, envelope.id, here.name, Failure.of(error))


def refused_on_its_routes(job: Declaration) -> Iterator[str]:
    """Give a sentence for each of a job's own options that any backend on its routes would refuse."""
    for name in backends_of(job.options):
        try:
            yield from refusals(job, settings().named(name))
        except ConfigurationError as error:
            yield f"{job.name}: {error}"
