"""An envelope as a Huey message: Huey's own fields, in JSON instead of a pickle."""

import msgspec

from unijob.adapter import Envelope
from unijob_engine.consumer import Delivery


class HueyMessage(msgspec.Struct):
    id: str
    name: str
    args: tuple[str]


_decode = msgspec.json.Decoder(HueyMessage).decode


def render(envelope: Envelope) -> bytes:
    return msgspec.json.encode(HueyMessage(envelope.id, envelope.job, (envelope.dumps(),)))


def read(delivery: Delivery) -> str:
    return _decode(delivery.item).args[0]
