"""Messages between a worker and a job process. `multiprocessing`'s connection takes twice the system calls."""

import os

_HEAD = 4  # bytes that hold the length of the message behind them
_READ_SIZE = 4096


class Channel:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.unread = b""

    def send(self, message: bytes) -> None:
        data = len(message).to_bytes(_HEAD) + message
        while data:
            written = os.write(self.descriptor, data)
            data = data[written:]

    def receive(self) -> bytes:
        """Raises EOFError. After a socket's timeout it raises BlockingIOError, and can be called again."""
        while len(self.unread) < _HEAD:
            self._read(_READ_SIZE)
        end = _HEAD + int.from_bytes(self.unread[:_HEAD])
        while len(self.unread) < end:
            self._read(end - len(self.unread))
        message, self.unread = self.unread[_HEAD:end], self.unread[end:]
        return message

    def _read(self, most: int) -> None:
        part = os.read(self.descriptor, most)
        if not part:
            raise EOFError
        self.unread += part
