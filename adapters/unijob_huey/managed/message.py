"""An envelope as a Huey message: Huey's own fields, in JSON instead of a pickle."""

import msgspec

from unijob.adapter import Envelope


class Message(msgspec.Struct):
    id: str
    name: str
    args: tuple[str]


def render(envelope: Envelope) -> bytes:
    return msgspec.json.encode(Message(envelope.id, envelope.job, (envelope.dumps(),)))


read = msgspec.json.Decoder(Message).decode
