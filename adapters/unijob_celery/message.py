"""An envelope as a Celery task message (protocol 2)."""

import os
from typing import Any

import msgspec
from celery import Celery, signals
from kombu import serialization

from unijob.adapter import Envelope

TASK = "unijob.run"

Described = tuple[Any, dict[str, Any], dict[str, Any]]
Rendered = tuple[bytes, dict[str, Any], dict[str, Any]]


def describe(app: Celery, envelope: Envelope, queue: str, time_limit: float | None = None) -> Described:
    """The body, headers and properties. Celery's logs and events show the job's name, and no arguments."""
    headers, properties, body, _ = app.amqp.as_task_v2(
        envelope.id,
        TASK,
        (envelope.dumps(),),
        shadow=envelope.job,
        argsrepr="(...)",
        kwargsrepr="{}",
        retries=envelope.attempt - 1,
        time_limit=time_limit,
        ignore_result=True,
    )
    # Tracing libraries add their headers here.
    signals.before_task_publish.send(
        sender=TASK,
        body=body,
        exchange="",
        routing_key=queue,
        declare=[],
        headers=headers,
        properties=properties,
        retry_policy=None,
    )
    signals.after_task_publish.send(sender=TASK, body=body, headers=headers, exchange="", routing_key=queue)
    return body, headers, properties


def render(described: Described, serializer: str = "json") -> Rendered:
    body, headers, properties = described
    content_type, content_encoding, data = serialization.dumps(body, serializer)
    data = data.encode(content_encoding) if isinstance(data, str) else data
    return data, headers, properties | {"content_type": content_type, "content_encoding": content_encoding}


def for_redis(rendered: Rendered, queue: str, priority: int) -> bytes:
    """The message as kombu stores it in a list."""
    body, headers, properties = rendered
    stored = {name.replace("_", "-"): properties.pop(name) for name in ("content_type", "content_encoding")}
    properties |= {
        "body_encoding": "base64",
        "delivery_info": {"exchange": "", "routing_key": queue},
        "delivery_mode": 2,
        "delivery_tag": os.urandom(16).hex(),
        "priority": priority,
    }
    return msgspec.json.encode(stored | {"body": body, "headers": headers, "properties": properties})


class _Canvas(msgspec.Struct):
    """A message that asks Celery to start further tasks is not ours."""

    callbacks: None = None
    errbacks: None = None
    chain: None = None
    chord: None = None


_decode = msgspec.json.Decoder(tuple[tuple[str], dict[str, None], _Canvas]).decode


def payload_of(message: Any) -> str:
    """The envelope in a kombu message. Raises for others, which Celery would log whole, and drop."""
    (payload,), kwargs, _ = _decode(message.body)
    headers = message.headers
    plain = not (kwargs or headers.get("eta") or headers.get("expires"))
    if not (plain and headers["task"] == TASK and headers["id"] and message.content_type == "application/json"):
        raise ValueError("not a unijob task")
    return payload
