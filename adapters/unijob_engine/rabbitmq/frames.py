"""The frames that pass for every job: a delivery and its acknowledgement. py-amqp handles all others.

Its general decoder takes as long over one delivery as a worker takes over the rest of a short job.
"""

from dataclasses import dataclass
from struct import Struct
from typing import Any

import amqp

_METHOD, _HEADER, _BODY = 1, 2, 3
_END = 0xCE

# Each frame begins with its type, its channel and the size of its payload, and has one more byte after that.
_START = Struct(">BHI")
_OVERHEAD = _START.size + 1
_DELIVER = Struct(">BHIHHB")  # then the method's class and number, and the length of the consumer's tag
_TAG_AND_FLAG = Struct(">Q?")
_CONTENT = Struct(">BHI4xQ")  # then the size of the body. The properties follow
_ACK = Struct(">BHIHHQ?B")


@dataclass(slots=True, eq=False, repr=False)
class Received:
    """A message that RabbitMQ has sent to a consumer."""

    channel: Any
    consumer_tag: str
    delivery_tag: int
    redelivered: bool
    body: bytes
    _properties: bytes | dict[str, Any]
    """They are decoded only when somebody asks."""

    @staticmethod
    def of(message: Any) -> "Received":
        """Convert one that py-amqp has read."""
        info = message.delivery_info
        body = body_of(message)
        return Received(
            message.channel, info["consumer_tag"], info["delivery_tag"], info["redelivered"], body, message.properties
        )

    @property
    def properties(self) -> dict[str, Any]:
        if isinstance(self._properties, bytes):
            decoded: dict[str, Any] = amqp.serialization.decode_properties_basic(self._properties, 0)[0]
            self._properties = decoded
        return self._properties

    @property
    def headers(self) -> dict[str, Any]:
        return self.properties.get("application_headers") or {}

    def header(self, name: str) -> object:
        if isinstance(self._properties, bytes) and name.encode() not in self._properties:
            return None
        return self.headers.get(name)


def body_of(message: Any) -> bytes:
    """A message's body as bytes. py-amqp leaves an empty body as text."""
    return bytes(message.body or b"")


def starts_with_a_whole_frame(data: bytes) -> bool:
    return len(data) >= _OVERHEAD + int.from_bytes(data[3:7])


def delivery_in(data: bytes, channel: Any) -> tuple[Received, int] | None:
    """Read a delivery on that channel at the start of `data`, and say where it ends.

    It gives None for anything else, and for a delivery that is not all there or whose body is not one frame.
    """
    if len(data) < _DELIVER.size:
        return None
    kind, number, size, class_id, method_id, tag_length = _DELIVER.unpack_from(data)
    if kind != _METHOD or number != channel.channel_id or (class_id, method_id) != amqp.spec.Basic.Deliver:
        return None

    header_at = size + _OVERHEAD
    if len(data) < header_at + _CONTENT.size:
        return None
    kind, its_number, size, body_size = _CONTENT.unpack_from(data, header_at)
    if kind != _HEADER or its_number != number:  # a heartbeat may come in between
        return None

    body_at = header_at + size + _OVERHEAD
    end = body_at + body_size + _OVERHEAD
    if len(data) < end or _START.unpack_from(data, body_at) != (_BODY, number, body_size) or not body_size:
        return None

    tag_end = _DELIVER.size + tag_length
    consumer_tag = data[_DELIVER.size : tag_end].decode()
    delivery_tag, redelivered = _TAG_AND_FLAG.unpack_from(data, tag_end)
    body = data[body_at + _START.size : end - 1]
    properties = data[header_at + _CONTENT.size : body_at - 1]
    return Received(channel, consumer_tag, delivery_tag, redelivered, body, properties), end


def ack(channel_id: int, delivery_tag: int) -> bytes:
    multiple = False
    return _ACK.pack(_METHOD, channel_id, _ACK.size - _OVERHEAD, *amqp.spec.Basic.Ack, delivery_tag, multiple, _END)
