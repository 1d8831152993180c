"""Handing envelopes to the adapter, and telling hooks and listeners."""

import logging
import time
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from unijob._adapter.base import Adapter
from unijob._config import middleware, registry
from unijob._config.settings import settings
from unijob._hooks.events import anyone_listens, emit
from unijob._hooks.hooks import any_hooks, hooks_for
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Failure
from unijob.errors import BrokerError, EnqueueError

log = logging.getLogger("unijob")

_last_outages: WeakKeyDictionary[Adapter, tuple[float, str]] = WeakKeyDictionary()


def send(adapter: Adapter, envelopes: Sequence[Envelope]) -> Sequence[Envelope]:
    """Returns those that no limit has dropped."""
    if not registry.any_uses_store():
        _send(adapter, envelopes)
        return envelopes
    with middleware.keeper.sending(envelopes) as admitted:
        if admitted:
            _send(adapter, admitted)
        return admitted


def _send(adapter: Adapter, envelopes: Sequence[Envelope]) -> None:
    if adapter.in_caller:  # the job is accepted before it runs, and not after
        _announce(envelopes)
        return adapter.send(envelopes)
    keys = settings().keys
    try:
        adapter.send([keys.seal(each) for each in envelopes] if keys else envelopes)
    except BrokerError as error:
        _last_outages[adapter] = time.monotonic(), str(error)
        failure = EnqueueError(f"{envelopes[0].job} was not confirmed. {error}")
        failure.uncertain = tuple(envelopes)
        for envelope in envelopes:
            emit("enqueue_failed", envelope, Failure.of(failure))
        raise failure from error.__cause__
    return _announce(envelopes)


def outage_since(adapter: Adapter, moment: float) -> str | None:
    """Why a send to that backend failed after that `time.monotonic()`, if one did."""
    when, why = _last_outages.get(adapter, (moment, None))
    return why if when > moment else None


def _announce(envelopes: Sequence[Envelope]) -> None:
    for envelope in envelopes if anyone_listens() or any_hooks() else ():
        emit("enqueued", envelope)
        for hook in hooks_for("after_enqueue", envelope.job):
            try:
                hook(envelope)
            except Exception:  # raised, it would make the caller send the job again
                log.exception("An after_enqueue hook failed for %s[%s], which is sent.", envelope.job, envelope.id)
