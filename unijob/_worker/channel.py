"""Messages between a worker and a job process. `multiprocessing`'s connection takes twice the system calls."""

import os

_HEAD = 4
_AT_ONCE = 2**14


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unread = bytearray()

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def send(self, message: bytes) -> None:
        data = len(message).to_bytes(_HEAD) + message
        while data:
            data = data[os.write(self._descriptor, data) :]

    def receive(self) -> bytes:
        """Raises EOFError."""
        return self._take(int.from_bytes(self._take(_HEAD)))

    def _take(self, size: int) -> bytes:
        while len(self._unread) < size:
            if not (part := os.read(self._descriptor, max(size - len(self._unread), _AT_ONCE))):
                raise EOFError
            self._unread += part
        taken = bytes(self._unread[:size])
        del self._unread[:size]
        return taken
