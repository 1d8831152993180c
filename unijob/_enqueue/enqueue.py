"""The way of a job from its call to the broker: route, hooks, host, transaction, middleware, send."""

import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from unijob._adapter.base import Adapter
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue import transactions
from unijob._enqueue.callers_context import in_callers_context
from unijob._enqueue.prepared import Prepared
from unijob._enqueue.routing import Routed, route
from unijob._hooks import monitors
from unijob._hooks.events import anyone_listens, emit
from unijob._hooks.hooks import any_hooks, hooks_for
from unijob._middleware import Batch, handler_for, installed, middleware_for
from unijob._serialization.arguments import too_large
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob.errors import (
    BrokerError,
    EnqueueError,
    InvalidArguments,
    InvalidOption,
    MissingContext,
    SendRefused,
    Skip,
    UnreadableMessage,
)

log = logging.getLogger("unijob")

T = TypeVar("T")

_ROOM_FOR_FIELDS = 2048  # more than all of an envelope's other fields can take


def enqueue(prepared: Prepared) -> Envelope | None:
    """Send a job, or hand it to the open transactions. Returns None if a hook or a middleware has dropped it."""

    def send_or_defer(job: Routed) -> Envelope | None:
        open_now = transactions.open_transactions() if prepared.after_commit else []
        if open_now:
            transactions.defer(job, open_now)
            return job.envelope
        sent = send(job.adapter, [job.envelope])
        return sent[0] if sent else None

    return accept(prepared, send_or_defer)


def admit(prepared: Prepared) -> Routed | None:
    """Do all that belongs to the call, for a job that is sent later. Returns None if a hook has dropped it."""
    return accept(prepared, lambda job: job)


def accept(prepared: Prepared, then: Callable[[Routed], T]) -> T | None:
    """Do all that belongs to the call, and pass the job to `then` at the point where its host would publish it.

    A host's headers are taken here and never again, since whoever sends the job on may be another tenant.
    """
    job = _past_the_hooks(prepared)
    if job is None:
        return None

    def proceed(envelope: Envelope) -> T:
        job.envelope = envelope
        return then(job)

    return job.adapter.around_call(job.envelope, proceed)


def _past_the_hooks(prepared: Prepared) -> Routed | None:
    """Make the job's envelope, find its backend, and let the hooks change or halt it."""
    if prepared.missing:
        raise MissingContext(
            f"{prepared.job.name}: the carried value {prepared.missing!r} is required; set it before enqueuing."
        )
    if prepared.takes_previous and "flow" not in prepared.fields:
        raise InvalidArguments(f"{prepared.job.name}: unijob.PREVIOUS has a value only inside unijob.chain(...).")
    envelope = prepared.envelope()
    if "sentry_sdk" in sys.modules and not envelope.bridge:  # a host's message has the trace already
        envelope = monitors.with_trace(envelope)
    job = _check(prepared, envelope)
    try:
        for hook in hooks_for("before_enqueue", prepared.job.name):
            changed = hook(job.envelope)
            if changed is False:
                raise InvalidOption("A before_enqueue hook returned False. To halt the job, raise unijob.Skip.")
            if isinstance(changed, Envelope):
                job = _check(prepared, _read_again(changed))
    except Skip:
        emit("skipped", job.envelope)
        return None
    except Exception as error:
        emit("enqueue_failed", job.envelope, Failure.of(error))
        raise
    return job


def _check(prepared: Prepared, envelope: Envelope) -> Routed:
    """Refuse an unknown queue, an envelope that is too large, and an option that its backend lacks."""
    job = prepared.job
    options = job.options
    max_size = settings().largest_envelope(bridged=bool(job.bridge))
    if not job.bridge and not registry.is_known(envelope.queue):  # a host makes its queues as they are used
        computed = callable(prepared.using.get("queue", options.queue))
        raise InvalidOption(f"{job.name}: {registry.unknown_queue(envelope.queue, computed=computed)}")
    # Encoding the whole envelope only to measure it would slow every call.
    near_the_limit = len(envelope.arguments) + len(envelope.context) > max_size - _ROOM_FOR_FIELDS
    if near_the_limit and len(envelope.dumps().encode()) > max_size:
        raise too_large(job.name, settings().max_size)
    routed = route(envelope, options)
    for lacking in job.refusals(routed.adapter):
        raise lacking
    for middleware in middleware_for(options):
        if refusal := middleware.refusal(job, routed.adapter):
            raise refusal
    return routed


def _read_again(changed: Envelope) -> Envelope:
    """Check what a hook has made of an envelope, as a worker will. `replace` checks nothing."""
    try:
        return Envelope.loads(changed.dumps())
    except UnreadableMessage as error:
        raise InvalidOption(f"A before_enqueue hook gave a field a wrong value: {error.__cause__ or error}") from None


def send(adapter: Adapter, envelopes: Sequence[Envelope]) -> Sequence[Envelope]:
    """Do what `try_to_send` does, for jobs that have no second chance, and so tell listeners of a failure."""
    try:
        return try_to_send(adapter, envelopes)
    except EnqueueError as error:
        if not adapter.in_caller:  # inline, it is the job's own error
            for envelope in error.uncertain:
                emit("enqueue_failed", envelope, Failure.of(error))
        raise


def try_to_send(adapter: Adapter, envelopes: Sequence[Envelope]) -> Sequence[Envelope]:
    """Pass admitted jobs through their middleware to the adapter. Returns those that were not dropped."""
    features = _features_of(envelopes)
    if not features:
        _hand_over(adapter, envelopes)
        return envelopes
    batch = Batch(adapter, envelopes)
    proceed: Callable[[], None] = partial(_hand_over_the_rest, batch)
    for middleware in reversed(installed()):
        if middleware.option in features or features & middleware.control_messages.keys():
            proceed = partial(middleware.around_send, batch, proceed)
    proceed()
    return batch.envelopes


def _features_of(envelopes: Sequence[Envelope]) -> set[str]:
    """Name what calls for a middleware: the jobs' options, and the control message that starts a flow."""
    features: set[str] = set()
    one_of_each_job = {envelope.job: envelope for envelope in envelopes}
    for name, envelope in one_of_each_job.items():
        if envelope.flow and handler_for(envelope):
            features.add(name)
        else:
            features.update(registry.options_of(name).features)
    return features


def _hand_over_the_rest(batch: Batch) -> None:
    """Send the jobs that no middleware has dropped."""
    if batch.envelopes:
        _hand_over(batch.adapter, batch.envelopes)


def _hand_over(adapter: Adapter, envelopes: Sequence[Envelope]) -> None:
    keys = settings().keys
    if adapter.in_caller:  # the job is accepted before it runs, and not after
        _announce(envelopes)
        adapter.send(envelopes)
        return
    try:
        adapter.send([keys.seal(each) for each in envelopes] if keys else envelopes)
    except BrokerError as error:
        _announce([each for each in envelopes if each.id in error.confirmed])
        raise _not_confirmed(envelopes, error) from error.__cause__
    _announce(envelopes)


def _not_confirmed(envelopes: Sequence[Envelope], error: BrokerError) -> EnqueueError:
    """Make the caller's error, which keeps what the adapter knows of each job."""
    uncertain = tuple(each for each in envelopes if each.id not in error.confirmed)
    first = uncertain[0] if uncertain else envelopes[0]
    failure = EnqueueError(f"{first.job} was not confirmed. {error}")
    failure.uncertain = uncertain
    failure.confirmed = error.confirmed
    if isinstance(error, SendRefused):
        failure.refusal = error
    return failure


def _announce(envelopes: Sequence[Envelope]) -> None:
    """Tell listeners and hooks of jobs that are sent."""
    if not (anyone_listens() or any_hooks()):
        return
    for envelope in envelopes:
        if handler_for(envelope):  # a control message is no job
            continue
        emit("enqueued", envelope)
        for hook in hooks_for("after_enqueue", envelope.job):
            try:
                in_callers_context(envelope, hook)
            except Exception:  # raised, it would make the caller send the job again
                log.exception("An after_enqueue hook failed for %s[%s], which is sent.", envelope.job, envelope.id)
