"""A host's message as the one argument of a job."""

from typing import Any

import msgspec
from msgspec import Raw

from unijob.errors import SerializationError

_decode = msgspec.json.Decoder(tuple[tuple[Raw], Any]).decode


def as_arguments(content: bytes) -> Raw:
    return Raw(b"[[%b],{}]" % content)


def content_of(arguments: Raw) -> bytes:
    try:
        return bytes(_decode(arguments)[0][0])
    except msgspec.DecodeError as error:
        raise SerializationError(f"The job holds no message of its host's ({error}).") from error
