"""Finding the envelope in a backend's message without its decoder, which may be pickle."""

import pickletools
from collections.abc import Iterator
from contextlib import suppress

import msgspec

_PICKLE = b"\x80"


def envelope_in(message: bytes, marker: str | None = None) -> str | None:
    """Its text, if the message is a pickle or JSON that holds one, and also holds `marker`."""
    with suppress(ValueError, RecursionError):
        if message.startswith(_PICKLE):  # listing a pickle's instructions runs none of them
            texts = [argument for _, argument, _ in pickletools.genops(message) if isinstance(argument, str)]
        else:  # a signature may follow
            texts = list(_texts(msgspec.json.decode(message[: max(map(message.rfind, b"]}")) + 1])))
        if marker is None or marker in texts:
            return next((text for text in texts if text.startswith('{"v":')), None)
    return None


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(part)
