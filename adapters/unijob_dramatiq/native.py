"""A host's Dramatiq messages: those that carry a job, and its actors' own."""

import os
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec
from dramatiq import Broker, Message

from unijob.adapter import Envelope, Native, envelope_in, with_message_headers

ACTOR = "unijob.run"
ENVELOPE = "unijob"
"""This option of the message holds the envelope. It is no argument, since Dramatiq logs those."""

_LINKS = ("pipe_target", "group_completion_uuid", "on_success", "on_failure", "on_retry_exhausted")

# These steer Dramatiq's own middleware and brokers, and say nothing of the caller.
_DRAMATIQS_OPTIONS = frozenset(
    {
        ENVELOPE,
        *_LINKS,
        "broker_priority",
        "eta",
        "group_completion_callbacks",
        "max_age",
        "max_backoff",
        "max_retries",
        "min_backoff",
        "notify_shutdown",
        "pipe_ignore",
        "redis_message_id",
        "requeue_timestamp",
        "result_ttl",
        "retries",
        "retry_when",
        "store_results",
        "throws",
        "time_limit",
        "traceback",
    }
)


def hosts_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Give the options that the host's own code has added to a message, such as a tenant."""
    return {name: options[name] for name in options.keys() - _DRAMATIQS_OPTIONS}


def payload_of(message: Any) -> str:
    """Give the envelope in a message for unijob's actor."""
    return with_message_headers(str(message.options.get(ENVELOPE)), hosts_options(message.options))


def message_for(envelope: Envelope, options: dict[str, Any]) -> Any:
    """Each message gets a new id, since a worker that holds two with one id miscounts them."""
    options = envelope.host_headers() | options | {ENVELOPE: envelope.dumps()}
    return Message(envelope.queue, ACTOR, (envelope.job,), {}, options, os.urandom(16).hex())


def encode(envelope: Envelope, options: dict[str, Any]) -> bytes:
    return bytes(message_for(envelope, options).encode())


def content_of(broker: Broker, body: bytes) -> str | Callable[[], Native | str]:
    """Give a job's envelope. For a host's own message, give a function that reads it, since that may unpickle."""
    payload = envelope_in(body, ACTOR)
    if payload is None:
        return partial(_read, broker, body)
    try:
        options = msgspec.json.decode(body)["options"]
    except (ValueError, LookupError, TypeError):  # a pickle is not loaded merely to look at a job
        return payload
    return with_message_headers(payload, hosts_options(options))


def call_in(message: Any, *, max_age: int | None = None) -> Native:
    """Describe a message for one of the host's own actors. Dramatiq's times are in milliseconds."""
    eta = message.options.get("eta")
    is_linked = any(message.options.get(name) for name in _LINKS)
    return Native(
        name=message.actor_name,
        id=str(message.message_id),
        args=message.args,
        kwargs=message.kwargs,
        due=datetime.fromtimestamp(eta / 1000, UTC) if eta else None,
        expires=datetime.fromtimestamp((message.message_timestamp + max_age) / 1000, UTC) if max_age else None,
        ties="is in a pipeline or group, or has a callback" if is_linked else None,
        headers=hosts_options(message.options),
        content=partial(as_content, message),
    )


def as_content(message: Any) -> bytes:
    """Give a message as it travels inside a job: what the host's encoder makes of it, as one JSON string."""
    return msgspec.json.encode(message.encode())


def message_in(content: bytes) -> Any:
    return Message.decode(msgspec.json.decode(content, type=bytes))


def _read(broker: Broker, body: bytes) -> Native | str:
    message = Message.decode(body)
    if message.actor_name == ACTOR:
        return payload_of(message)
    max_age = message.options.get("max_age")
    actor = broker.actors.get(message.actor_name)
    if actor and not max_age:
        max_age = actor.options.get("max_age")
    return call_in(message, max_age=max_age)
