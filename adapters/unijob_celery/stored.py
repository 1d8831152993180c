"""A Celery message as it travels inside a job: what kombu would have handed to the broker."""

from dataclasses import dataclass, replace
from typing import Any

from kombu.utils import json

# What AMQP carries beside the headers. Celery also passes its own options on as properties, where nothing reads them.
_PROPERTIES = ("app_id", "correlation_id", "message_id", "priority", "reply_to", "timestamp", "type", "user_id")


@dataclass(kw_only=True, slots=True)
class StoredMessage:
    body: str | bytes
    """As the host's serializer and compression made it."""
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    queue: str
    """Celery's name for it."""
    exchange: str
    routing_key: str
    redelivered: bool = False
    """Whether a run has given it back."""

    def dumps(self) -> bytes:
        """kombu's JSON keeps the types that a header may have, such as bytes and datetimes."""
        text: str = json.dumps({name: getattr(self, name) for name in self.__slots__})
        return text.encode()


def loads(content: bytes) -> StoredMessage:
    return StoredMessage(**json.loads(content))


def as_stored(body: bytes, headers: dict[str, Any], properties: dict[str, Any], delivery: Any) -> StoredMessage:
    """For a message that waits on the broker. Its reader knows its queue."""
    delivery = delivery or {}
    return StoredMessage(
        body=body,
        content_type=properties.get("content_type", ""),
        content_encoding=properties.get("content_encoding", ""),
        headers=headers,
        properties=kept_properties(properties),
        queue="",
        exchange=delivery.get("exchange") or "",
        routing_key=delivery.get("routing_key") or "",
    )


def kept_properties(properties: dict[str, Any]) -> dict[str, Any]:
    return {name: properties[name] for name in _PROPERTIES if properties.get(name) is not None}


def begun_anew(message: StoredMessage) -> StoredMessage:
    """With all of its retries before it, and without its expiry. Protocol 1 has those in its body, where they stay."""
    if "task" not in message.headers:
        return message
    return replace(message, headers=message.headers | {"retries": 0, "expires": None, "eta": None}, redelivered=False)
