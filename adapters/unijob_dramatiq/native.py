"""A host's Dramatiq messages: those that carry a job, and its actors' own."""

import os
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from dramatiq import Broker, Message

from unijob.adapter import Envelope, Native, envelope_in

ACTOR = "unijob.run"
ENVELOPE = "unijob"
"""The message's option that holds it, since Dramatiq logs arguments."""

_LINKS = ("pipe_target", "group_completion_uuid", "on_success", "on_failure", "on_retry_exhausted")


def message_for(envelope: Envelope, options: dict[str, Any]) -> Any:
    # An id for each send: a worker that holds two messages with one id miscounts them.
    envelope, added = envelope.split_headers()
    options = added | options | {ENVELOPE: envelope.dumps()}
    return Message(envelope.queue, ACTOR, (envelope.job,), {}, options, os.urandom(16).hex())


def encode(envelope: Envelope, options: dict[str, Any]) -> bytes:
    return bytes(message_for(envelope, options).encode())


def content_of(broker: Broker, body: bytes) -> str | Callable[[], Native | str]:
    return envelope_in(body, ACTOR) or partial(_read, broker, body)


def call_in(message: Any, *, max_age: int | None = None) -> Native:
    eta = message.options.get("eta")
    return Native(
        name=message.actor_name,
        id=str(message.message_id),
        args=message.args,
        kwargs=message.kwargs,
        due=datetime.fromtimestamp(eta / 1000, UTC) if eta else None,
        expires=datetime.fromtimestamp((message.message_timestamp + max_age) / 1000, UTC) if max_age else None,
        ties="is in a pipeline or group, or has a callback" if any(map(message.options.get, _LINKS)) else None,
    )


def _read(broker: Broker, body: bytes) -> Native | str:
    message = Message.decode(body)
    if message.actor_name == ACTOR:
        return str(message.options[ENVELOPE])
    actor = broker.actors.get(message.actor_name)
    return call_in(message, max_age=message.options.get("max_age") or (actor.options.get("max_age") if actor else None))
