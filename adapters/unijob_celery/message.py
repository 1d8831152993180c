"""An envelope as a Celery task message (protocol 2)."""

import os
from base64 import b64decode
from typing import Any

import msgspec
from kombu import serialization

from unijob.adapter import Envelope
from unijob_celery.headers import PROPERTIES

TASK = "unijob.run"

Described = tuple[Any, dict[str, Any], dict[str, Any]]
"""A message's body, headers and properties, before the body is serialized."""
Rendered = tuple[bytes, dict[str, Any], dict[str, Any]]
"""The same three parts, as a broker takes them."""


def describe(envelope: Envelope) -> Described:
    """Describe a job's message. Celery's logs and events show the job's name, and no arguments.

    Its parts are Celery's own, less the empty headers: `as_task_v2` alone takes longer than a whole send.
    """
    added = envelope.host_headers()
    body: Any = (envelope.dumps(),), {}, {"callbacks": None, "errbacks": None, "chain": None, "chord": None}
    properties = {**added.pop(PROPERTIES, {}), "correlation_id": envelope.id}
    headers: dict[str, Any] = {
        "lang": "py",
        "task": TASK,
        "id": envelope.id,
        "shadow": envelope.job,
        "retries": envelope.attempt - 1,
        "argsrepr": "(...)",
        "kwargsrepr": "{}",
        "ignore_result": True,
    }
    return body, added | headers, properties


def render(described: Described, serializer: str = "json") -> Rendered:
    body, headers, properties = described
    data: str | bytes
    if serializer == "json":  # this is several times as fast as kombu's encoder
        kind, encoding, data = "application/json", "utf-8", msgspec.json.encode(body)
    else:
        kind, encoding, data = serialization.dumps(body, serializer)
    if isinstance(data, str):
        data = data.encode(encoding)
    properties["content_type"] = kind
    properties["content_encoding"] = encoding
    return data, headers, properties


def for_redis(rendered: Rendered, queue: str, priority: int) -> bytes:
    """Write the message as kombu stores it in a list."""
    body, headers, properties = rendered
    stored = {"content-type": properties.pop("content_type"), "content-encoding": properties.pop("content_encoding")}
    properties |= {
        "body_encoding": "base64",
        "delivery_info": {"exchange": "", "routing_key": queue},
        "delivery_mode": 2,
        "delivery_tag": os.urandom(16).hex(),
        "priority": priority,
    }
    return msgspec.json.encode(stored | {"body": body, "headers": headers, "properties": properties})


def body_on_redis(stored: bytes) -> bytes:
    """Give a stored message's body, which is empty for a message that is not kombu's."""
    try:
        return b64decode(msgspec.json.decode(stored)["body"])
    except (ValueError, LookupError, TypeError):
        return b""
