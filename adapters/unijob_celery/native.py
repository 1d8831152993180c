"""Reading Celery's messages as they wait, the host's own tasks included."""

import re
import time
from base64 import b64decode
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any

import msgspec
from celery import Celery
from kombu import compression, serialization

from unijob.adapter import Native, envelope_in, with_message_headers
from unijob_celery.headers import of_message
from unijob_celery.message import TASK
from unijob_celery.stored import StoredMessage, as_stored

Content = str | bytes | Callable[[], Native | str]

_HAS_ETA = re.compile(rb'"eta": ?"')
_CANVAS = ("callbacks", "errbacks", "chain", "chord")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


def ties(fields: Mapping[str, Any]) -> str | None:
    """Say what ties a task to Celery, if anything does."""
    if any(fields.get(name) for name in _CANVAS):
        return "is in a chain or chord, or has a callback"
    return None


def due(app: Celery, fields: Mapping[str, Any], field: str = "eta") -> datetime | None:
    """Read one of a message's times. One without a zone is in the app's."""
    if not fields.get(field):
        return None
    moment = datetime.fromisoformat(fields[field])
    return moment if moment.tzinfo else moment.replace(tzinfo=app.timezone)


def content_of(app: Celery, message: StoredMessage) -> Content:
    """Give a job's envelope. For a host's own task, give a function that reads it, since that may unpickle."""
    body, headers, kind = message.body, message.headers, message.content_type
    assert isinstance(body, bytes)
    read = partial(_read, app, message)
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
        fields = msgspec.json.decode(stored)
        properties = fields.get("properties") or {}
        message = as_stored(b64decode(fields["body"]), fields["headers"], properties, properties.get("delivery_info"))
        message.content_type, message.content_encoding = fields["content-type"], fields["content-encoding"]
        return content_of(app, message)
    except _MALFORMED:
        return stored


def is_due_later(app: Celery, stored: bytes) -> bool:
    """Tell whether a message on Redis has an ETA that has not come."""
    if not _HAS_ETA.search(stored):  # this spares decoding most of them
        return False
    try:
        eta = due(app, msgspec.json.decode(stored)["headers"])
    except _MALFORMED:
        return False
    return eta is not None and eta.timestamp() > time.time()


def _read(app: Celery, message: StoredMessage) -> Native | str:
    body, headers = message.body, message.headers
    if headers.get("compression"):
        body = compression.decompress(body, headers["compression"])
    accepted = serialization.prepare_accept_content(app.conf.accept_content)
    decoded = serialization.loads(body, message.content_type, message.content_encoding, accept=accepted)
    if isinstance(decoded, dict):  # protocol 1
        fields = decoded
    else:
        args, kwargs, canvas = decoded
        fields = {**headers, "args": args, "kwargs": kwargs, **(canvas or {})}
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
        content=message.dumps,
        headers=of_message(headers, {}),
    )
