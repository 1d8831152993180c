"""What the features share: the store, and control messages."""

import logging
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import msgspec

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.registry import Declaration
from unijob._config.settings import settings
from unijob._execute import rules
from unijob._job.options import DEFAULT_BACKEND
from unijob._job.outcome import Outcome
from unijob._middleware import Batch, Execution, Middleware
from unijob._serialization.envelope import DEFAULT_PRIORITY, VERSION, Envelope, new_id
from unijob._timings import timings
from unijob.errors import BrokerError, StoreError, UnsupportedOption
from unijob.store.base import Store

log = logging.getLogger("unijob")


class StoreMiddleware(Middleware):
    """The base of an option that needs the store. While that is down, jobs are sent, and wait on their broker."""

    option: str

    def refusal(self, job: Declaration, adapter: Adapter) -> Exception | None:
        if self.option in job.options.optional or store_for(adapter):
            return None
        current = settings()
        why = f"{adapter.name} has no delays, which that needs." if current.opened_store else current.why_no_store()
        return UnsupportedOption(
            f"{job.name}: the option {self.option} needs a store. {why} "
            f"Or let the job run without it: optional=[{self.option!r}]."
        )

    def around_run(self, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        job, envelope, adapter = execution.job, execution.envelope, execution.adapter
        if refusal := self.refusal(job, adapter):
            return Outcome.of("parked", envelope, refusal)
        store = store_for(adapter)
        if not store:  # the option is optional
            return proceed()
        try:
            return self.run(store, execution, proceed)
        except (StoreError, BrokerError, UnsupportedOption) as error:
            return waiting_for_the_store(execution, error)
        except _NoKey as failed:
            return rules.after_error(job, envelope, failed.error, adapter)

    def run(self, store: Store, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        """This is `around_run`, with the store. It may raise only before it proceeds."""
        return proceed()

    def ours_in(self, batch: Batch, envelopes: Sequence[Envelope]) -> Iterator[tuple[Store, Declaration, Envelope]]:
        """Yield the jobs that have this option, for as long as the store answers."""
        store = settings().opened_store
        for envelope in envelopes:
            job = registry.find(envelope.job)
            if store and job and self.option in job.options.features and not batch.store_is_down:
                yield store, job, envelope


class _NoKey(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


def key_of(function: Callable[..., object], job: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    return job.codec.digest(registry.compute(function, job, args, kwargs), settings().max_size)


def with_key(execution: Execution, field: str, function: Callable[..., object] | None) -> Envelope:
    """Give a run's envelope its key. It lacks one if it was sent before its job had the option, or with `PREVIOUS`."""
    job, envelope = execution.job, execution.envelope
    if function and not getattr(envelope, field):
        try:
            key = key_of(function, job, *job.codec.decode(envelope.arguments))
        except Exception as error:
            raise _NoKey(error) from None
        execution.envelope = envelope.replace(**{field: key})
    return execution.envelope


def waiting_for_the_store(execution: Execution, error: Exception) -> Outcome:
    """Return the outcome of a job that cannot start while the store is down. Inline, it has nowhere to wait."""
    if execution.adapter.in_caller:
        return Outcome.of("parked", execution.envelope, error)
    log.warning("%s[%s] waits for the store. %s", execution.job.name, execution.envelope.id, error)
    return Outcome("postponed", later(execution.envelope, timings.store_retry))


def later(envelope: Envelope, seconds: float) -> Envelope:
    return envelope.replace(run_at=_clock.now() + timedelta(seconds=seconds))


ROUTED = "routed"


def home(store: Store, adapter: Adapter) -> str:
    """Return the part of a waitlist's name that stands for the backend to which its jobs go back."""
    return ROUTED if settings().backends else digest(store.scoped(adapter.name))[:8]


def store_for(adapter: Adapter) -> Store | None:
    """Return the store. A backend without delays has none, since no job could wait out an outage on it."""
    if adapter.in_caller or adapter.capabilities("default").delay:
        return settings().opened_store
    return None


@contextmanager
def best_effort(what: str, batch: Batch | None = None) -> Iterator[None]:
    """Log an outage in the block, and go on. A batch then asks the store no more."""
    try:
        yield
    except (StoreError, BrokerError) as error:
        log.warning("A job is not %s in the store. %s", what, error)
        if batch:
            batch.store_is_down = True


def control_message(name: str, adapter: Adapter, queue: str, wait: float, content: object = ([], {})) -> Envelope:
    """Make a message to a worker. It passes any backlog, where the backend has priorities."""
    now = _clock.now()
    return Envelope(
        v=VERSION,
        id=new_id(),
        job=name,
        queue=queue,
        priority=0 if adapter.capabilities(queue).priority else DEFAULT_PRIORITY,
        enqueued_at=now,
        run_at=now + timedelta(seconds=wait) if wait else None,
        arguments=msgspec.Raw(msgspec.json.encode(content)),
    )


def backend_name(adapter: Adapter) -> str:
    """Return the adapter's name in `configure`."""
    return next((name for name in settings().backends if settings().named(name) is adapter), DEFAULT_BACKEND)


def worker_name() -> str:
    return f"{platform.node()}:{os.getpid()}"


def digest(text: str) -> str:
    from hashlib import sha256

    return sha256(text.encode(errors="replace")).hexdigest()[:32]
