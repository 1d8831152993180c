"""What the flows' control messages share: one that cannot be acted on yet is sent again for later."""

import logging
from collections.abc import Callable

import msgspec

from unijob import _clock
from unijob._adapter.base import Adapter
from unijob._config.settings import settings
from unijob._enqueue.routing import send_again
from unijob._features.base import later
from unijob._features.flows.plan import Plan
from unijob._features.pause.control import keep_copy, past_pauses
from unijob._middleware import Handler
from unijob._serialization.envelope import Envelope
from unijob._timings import timings
from unijob.errors import BrokerError, ConfigurationError, MissingKey, StoreError, UnsupportedOption

log = logging.getLogger("unijob")

NOT_NOW = (StoreError, BrokerError, ConfigurationError, MissingKey, UnsupportedOption)
"""The errors that pass when a server is back, or that another worker may not have."""

_LONGEST_BACKOFF = 60.0


def handler(act: Callable[[Envelope, Plan, int, Adapter], None]) -> Handler:
    """`act` gets the decrypted message, its flow's plan, and its position there."""

    def handle(message: Envelope, adapter: Adapter) -> None:
        plan = None
        try:
            message = settings().keys.open(message)
            plan, at = Plan.of(message)
            if message.progress and plan.exists():
                plan.note_sent(msgspec.json.decode(message.progress, type=list[int]))
            act(message, plan, at, adapter)
        except msgspec.DecodeError:  # no release writes such a message, and trying again would not help
            return
        except NOT_NOW as error:
            log.warning("A flow cannot go on yet. %s", error)
            if plan:
                message = with_unnoted(message, plan)
            send_later(adapter, message, _backoff(message, error))

    return past_pauses(handle)


def with_unnoted(message: Envelope, plan: Plan) -> Envelope:
    """Let the message say which jobs were sent, where the store could not, so that none is sent twice."""
    if not plan.unnoted:
        return message
    return message.replace(progress=msgspec.Raw(msgspec.json.encode(plan.unnoted)))


def send_later(adapter: Adapter, message: Envelope, seconds: float) -> None:
    message = later(message, seconds)
    keep_copy(adapter, message)
    send_again(adapter, message)


def _backoff(message: Envelope, error: Exception) -> float:
    """A broker that refuses a job is asked less often as that goes on."""
    if not getattr(error, "refusal", None):
        return timings.store_retry
    waited = (_clock.now() - message.enqueued_at).total_seconds()
    return max(timings.store_retry, min(waited / 2, _LONGEST_BACKOFF))
