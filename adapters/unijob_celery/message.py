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
Rendered = tuple[bytes, dict[str, Any], dict[str, Any]]


def describe(envelope: Envelope) -> Described:
    """The body, headers and properties. Celery's logs and events show the job's name, and no arguments.

    They are Celery's own, less the empty headers: `as_task_v2` alone takes longer than a whole send.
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
    return body, added | headers if added else headers, properties


def render(described: Described, serializer: str = "json") -> Rendered:
    body, headers, properties = described
    if serializer == "json":
        kind, encoding, data = "application/json", "utf-8", msgspec.json.encode(body)
    else:
        kind, encoding, data = serialization.dumps(body, serializer)
    properties["content_type"], properties["content_encoding"] = kind, encoding
    return data.encode(encoding) if isinstance(data, str) else data, headers, properties


def for_redis(rendered: Rendered, queue: str, priority: int) -> bytes:
    """The message as kombu stores it in a list."""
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
    try:
        return b64decode(msgspec.json.decode(stored)["body"])
    except (ValueError, LookupError, TypeError):
        return b""
