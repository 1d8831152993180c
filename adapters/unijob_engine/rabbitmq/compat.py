"""py-amqp's private names."""

import os
import ssl
from contextlib import nullcontext
from typing import Any

import amqp

from unijob_engine.rabbitmq.frames import starts_with_a_whole_frame

_READ_AHEAD = 32_768


class _ContextTransport(amqp.transport.SSLTransport):  # type: ignore[misc]
    def _wrap_socket(self, sock: Any, context: Any = None, **options: Any) -> Any:
        return context.wrap_socket(sock, do_handshake_on_connect=False, **options)


class BufferedTransport(amqp.transport.TCPTransport):  # type: ignore[misc]
    """py-amqp's own takes five system calls for each frame, and a message has three frames."""

    _read_buffer: bytes

    def _setup_transport(self) -> None:
        super()._setup_transport()
        receive = self.sock.recv
        self._quick_recv = lambda least: receive(max(least, _READ_AHEAD))  # py-amqp keeps what it did not ask for

    @property
    def unread(self) -> bytes:
        return self._read_buffer

    def skip(self, count: int) -> None:
        self._read_buffer = self._read_buffer[count:]

    def fill(self) -> None:
        """Take what the socket has, without waiting. The socket has a timeout, so its descriptor does not block."""
        try:
            data = os.read(self.sock.fileno(), _READ_AHEAD)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError("the broker has closed the connection")
        self._read_buffer += data

    def has_a_frame(self) -> bool:
        """Whether a whole one has been read already, so that the socket shows nothing of it."""
        return starts_with_a_whole_frame(self._read_buffer)

    def having_timeout(self, timeout: float | None) -> Any:
        if self.has_a_frame():
            return nullcontext(self.sock)
        return super().having_timeout(timeout)


class ConnectionWithContext(amqp.Connection):  # type: ignore[misc]
    """Also takes a finished SSLContext, which is all that a host's pika can give."""

    def Transport(self, host: str, timeout: float, tls: Any, *timeouts: Any, **options: Any) -> Any:
        if isinstance(tls, dict) and isinstance(tls.get("context"), ssl.SSLContext):
            return _ContextTransport(host, connect_timeout=timeout, ssl=tls)
        if not tls:
            return BufferedTransport(host, connect_timeout=timeout)
        return super().Transport(host, timeout, tls, *timeouts, **options)
