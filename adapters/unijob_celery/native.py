"""Reading Celery's messages as they wait, the host's own tasks included."""

import re
import time
from base64 import b64decode
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

import msgspec
from celery import Celery
from kombu import compression, serialization

from unijob.adapter import Native, envelope_in, with_message_headers
from unijob_celery.headers import of_message
from unijob_celery.message import TASK

Content = str | bytes | Callable[[], Native | str]

_HAS_ETA = re.compile(rb'"eta": ?"')
_CANVAS = ("callbacks", "errbacks", "chain", "chord")


def ties(fields: Mapping[str, Any]) -> str | None:
    return "is in a chain or chord, or has a callback" if any(map(fields.get, _CANVAS)) else None


def due(app: Celery, fields: Mapping[str, Any], field: str = "eta") -> datetime | None:
    eta = fields.get(field) and datetime.fromisoformat(fields[field])
    return (eta if eta.tzinfo else eta.replace(tzinfo=app.timezone)) if eta else None


def content_of(app: Celery, body: bytes, headers: Mapping[str, Any], kind: str, encoding: str) -> Content:
    read = partial(_read, app, body, headers, kind, encoding)
    if headers.get("task") != TASK:
        return read
    if kind in ("application/json", "application/x-python-serialize"):
        payload = envelope_in(body)
    else:
        payload = str(read())
    if payload is None:
        return body
    return with_message_headers(payload, of_message(headers, {}))


def content_on_redis(app: Celery, stored: bytes) -> Content:
    try:
        at = msgspec.json.decode(stored)
        return content_of(app, b64decode(at["body"]), at["headers"], at["content-type"], at["content-encoding"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return stored


def is_due_later(app: Celery, stored: bytes) -> bool:
    """For a message on Redis."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        eta = _HAS_ETA.search(stored) and due(app, msgspec.json.decode(stored)["headers"])
        return bool(eta and eta.timestamp() > time.time())
    return False


def _read(app: Celery, body: bytes, headers: Mapping[str, Any], kind: str, encoding: str) -> Native | str:
    if headers.get("compression"):
        body = compression.decompress(body, headers["compression"])
    accepted = serialization.prepare_accept_content(app.conf.accept_content)
    decoded = serialization.loads(body, kind, encoding, accept=accepted)
    if isinstance(decoded, dict):  # protocol 1
        fields = decoded
    else:
        fields = {**headers, "args": decoded[0], "kwargs": decoded[1], **(decoded[2] or {})}
    if fields["task"] == TASK:
        return str(fields["args"][0])
    return Native(
        name=fields["task"],
        id=str(fields["id"]),
        args=fields.get("args") or (),
        kwargs=fields.get("kwargs") or {},
        due=due(app, fields),
        expires=due(app, fields, "expires"),
        ties=ties(fields),
        headers=of_message(headers, {}),
    )
