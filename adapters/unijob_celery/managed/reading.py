"""Finding the envelope in a Celery task message. Each function raises for a message that unijob did not send."""

from collections.abc import Mapping
from typing import Any

import msgspec

from unijob_celery.message import TASK
from unijob_engine.consumer import Delivery


class _KombuMessage(msgspec.Struct):
    """A message as kombu stores it in a Redis list. msgspec takes the body's base64 off."""

    body: bytes
    headers: dict[str, Any]
    content_type: str = msgspec.field(name="content-type")


class _Canvas(msgspec.Struct):
    """A message that asks Celery to start further tasks is not ours."""

    callbacks: None = None
    errbacks: None = None
    chain: None = None
    chord: None = None


_decode_stored = msgspec.json.Decoder(_KombuMessage).decode
_decode_body = msgspec.json.Decoder(tuple[tuple[str], dict[str, None], _Canvas]).decode


def read_on_redis(delivery: Delivery) -> str:
    stored = _decode_stored(delivery.item)
    return _envelope_in(stored.body, stored.headers, stored.content_type)


def read_on_rabbitmq(delivery: Delivery) -> str:
    message = delivery.token
    return _envelope_in(delivery.item, message.headers, message.properties["content_type"])


def _envelope_in(body: bytes, headers: Mapping[str, Any], content_type: str) -> str:
    if headers["task"] != TASK or content_type != "application/json":
        raise ValueError("it is another task")
    arguments, keywords, _ = _decode_body(body)
    if keywords or headers.get("eta") or headers.get("expires"):
        raise ValueError("it has options that only Celery's worker honours")
    return arguments[0]
