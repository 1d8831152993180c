"""Messages between a worker and a job process. `multiprocessing`'s connection takes twice the system calls."""

import os

_HEAD = 4
_AT_ONCE = 2**12


class Channel:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.unread = b""

    def send(self, message: bytes) -> None:
        data = len(message).to_bytes(_HEAD) + message
        while data:
            data = data[os.write(self.descriptor, data) :]

    def receive(self) -> bytes:
        """Raises EOFError."""
        data = self.unread
        while len(data) < (end := _HEAD + int.from_bytes(data[:_HEAD])):
            if not (part := os.read(self.descriptor, max(end - len(data), _AT_ONCE) if data[3:4] else _AT_ONCE)):
                raise EOFError
            data += part
        self.unread = data[end:]
        return data[_HEAD:end]
