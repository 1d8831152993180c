"""Messages between a worker and a job process. `multiprocessing`'s connection takes twice the system calls."""

import os

_HEAD = 4
_AT_ONCE = 2**14


def send(descriptor: int, message: bytes) -> None:
    data = len(message).to_bytes(_HEAD) + message
    while data:
        data = data[os.write(descriptor, data) :]


def receive(descriptor: int) -> bytes:
    """The two sides take turns, so nothing follows a message until it is answered. Raises EOFError."""
    parts, size, missing = [], None, _HEAD
    while missing > 0:
        parts.append(part := os.read(descriptor, max(missing, _AT_ONCE)))
        if not part:
            raise EOFError
        missing -= len(part)
        if size is None and missing <= 0:
            size = int.from_bytes(b"".join(parts)[:_HEAD])
            missing += size
    return b"".join(parts)[_HEAD:]
